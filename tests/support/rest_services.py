"""Mocks of five catalog services, each with the documented differences that affect a client."""

import re
import time
import uuid
from datetime import datetime
from urllib.parse import unquote

from flask import request
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.wrappers import Response

from tests.support.rest import TOKEN, _build_error
from tests.support.rest_management import ManagedRestServer
from tests.support.s3 import KEY_ID, REGION, S3

CLIENT_SECRET = "not-a-real-client-secret"
_TABLE_ROUTE = "/v1/main/namespaces/<namespace>/tables/<name>"
_DENIAL = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Clock:
    """Stands in for the module `time`."""

    offset_seconds = 0

    def time(self):
        return time.time() + self.offset_seconds


class RestrictedS3(S3):
    """Accepts a temporary key only for its location, and only until it expires."""

    def __enter__(self):
        super().__enter__()
        self.clock, self._grants = Clock(), {KEY_ID: ("", float("inf"))}
        server = self._server._server
        self._application, server.app = server.app, self._authorize_request
        return self

    def issue_key(self, location, lifetime_seconds):
        key_id, expires_at = uuid.uuid4().hex, self.clock.time() + lifetime_seconds
        self._grants[key_id] = location.removeprefix("s3://").partition("/")[2], expires_at
        return key_id, expires_at

    def _authorize_request(self, environ, start_response):
        match = re.search(r"Credential=(\w+)", environ.get("HTTP_AUTHORIZATION", ""))
        prefix, expires_at = self._grants.get(match and match[1], ("", 0))
        target = unquote(f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}")
        is_allowed = prefix in target and self.clock.time() < expires_at
        application = self._application if is_allowed else Response(_DENIAL, 403)
        return application(environ, start_response)


class _Service(ManagedRestServer):
    base_path = ""

    def __enter__(self):
        app = super().__enter__()._server.app
        self._add_routes(app)
        self._server.app = DispatcherMiddleware(Response(status=404), {self.base_path: app})
        self.origin = self.properties["uri"]
        return self

    def _add_routes(self, app):
        pass


class S3TablesServer(_Service):
    """SigV4, no staged creation, no list of endpoints, flat namespaces, and only purging drops."""

    base_path, signing_name = "/iceberg", "s3tables"
    staging_message = "Stage-create is currently not supported."

    def _authorize_request(self):
        if f"/{self.signing_name}/aws4_request" not in request.headers.get("Authorization", ""):
            return _build_error(403, "ForbiddenException")
        return None

    def _get_config(self):
        return {"defaults": {}, "overrides": {"prefix": "main"}}

    def _create_table(self, namespace):
        if request.get_json()["stage-create"]:
            return _build_error(400, "BadRequestException", self.staging_message)
        return super()._create_table(namespace)

    def _list_child_namespaces(self):
        if request.args.get("parent"):
            return _build_error(
                400, "BadRequestException", "Multipart namespaces are not supported"
            )
        return super()._list_child_namespaces()

    def _drop_table_entry(self, namespace, name):
        is_purge = request.args["purgeRequested"].lower() == "true"
        if self.signing_name == "s3tables" and not is_purge:
            message = "S3 Tables only supports dropping tables with purge enabled."
            return _build_error(400, "BadRequestException", message)
        return super()._drop_table_entry(namespace, name)


class GlueRestServer(S3TablesServer):
    """A creation must also name the table's location."""

    signing_name, staging_message = "glue", "Stage create is not supported"

    def _create_table(self, namespace):
        if not request.get_json().get("location"):
            message = "Location information cannot be null while creating an iceberg table"
            return _build_error(400, "InvalidInputException", message)
        return super()._create_table(namespace)


class _OAuthService(_Service):
    """Its clients have no access to `s3` but what it delegates."""

    token_path = ""

    def __init__(self, s3):
        super().__init__(**s3.create_warehouse())
        self._s3 = s3
        self._store_config = {"s3.endpoint": s3.endpoint, "client.region": REGION}

    def __enter__(self):
        super().__enter__()
        if not self.token_path.startswith(self.base_path):
            self._server.app.mounts[self.token_path] = self._serve_token
        return self

    def _serve_token(self, environ, start_response):
        with self._server.app.mounts[self.base_path].request_context(environ):
            return self._issue_token()(environ, start_response)

    def _issue_token(self):
        secret = request.form.get("client_secret") or request.authorization.password
        if secret != CLIENT_SECRET:
            return Response('{"error": "invalid_client"}', 401)
        return Response(
            f'{{"access_token": "{TOKEN}", "token_type": "bearer", "expires_in": 3600}}'
        )

    def _authorize_request(self):
        if request.base_url.endswith(self.token_path):
            return self._issue_token()
        return super()._authorize_request()


class PolarisServer(_OAuthService):
    """OAuth2, and temporary keys in `storage-credentials` that last one hour."""

    base_path, token_path = "/api/catalog", "/api/catalog/v1/oauth/tokens"
    has_credentials_endpoint = False
    """Polaris 1.5 serves it, but doesn't list it."""

    def _add_routes(self, app):
        app.get(f"{_TABLE_ROUTE}/credentials")(self._load_credentials)

    def _get_config(self):
        config = super()._get_config()
        if self.has_credentials_endpoint:
            table = "/v1/{prefix}/namespaces/{namespace}/tables/{table}"
            config["endpoints"].append(f"GET {table}/credentials")
        return config

    def _load_credentials(self, namespace, name):
        response = self._load_table(namespace, name)
        if isinstance(response, dict):
            return {"storage-credentials": response["storage-credentials"]}
        return response

    def _build_table_response(self, location, metadata):
        credentials = [
            self._vend_credential("s3://", scope="another-location"),
            self._vend_credential(metadata.location, scope=metadata.location),
        ]
        response = super()._build_table_response(location, metadata)
        return response | {"config": self._store_config, "storage-credentials": credentials}

    def _vend_credential(self, prefix, scope):
        key_id, expires_at = self._s3.issue_key(f"s3://bucket/{scope.rpartition('/')[2]}", 3600)
        config = {
            "s3.access-key-id": key_id,
            "s3.secret-access-key": "vended-secret",
            "s3.session-token": "vended-token",
            "s3.session-token-expires-at-ms": str(int(expires_at * 1000)),
        }
        return {"prefix": prefix, "config": config}


class LakekeeperServer(_OAuthService):
    """OAuth2 with a separate identity provider, and a signing endpoint for each table.

    It stores a staged table, and replaces it when the same name is staged again.
    """

    base_path, token_path = "/catalog", "/realms/lake/protocol/openid-connect/token"
    denies_signing = False
    signs_listings = True
    """False is the behaviour before version 0.13.6."""

    def __enter__(self):
        self._staged_uuids = {}
        return super().__enter__()

    def _add_routes(self, app):
        app.post("/v1/signer/<directory>/v1/aws/s3/sign")(self._sign_request)

    def _create_table(self, namespace):
        body = request.get_json()
        if "write.data.path" in body["properties"]:
            message = "Properties contain unsupported property: 'write.data.path'"
            return _build_error(409, "FailedToSetProperties", message)
        response = super()._create_table(namespace)
        if isinstance(response, dict):
            key = (*namespace.split("\x1f"), body["name"])
            self._staged_uuids[key] = response["metadata"]["table-uuid"]
        return response

    def _apply_commit(self, key, commit):
        uuids = {str(update.uuid) for update in commit.updates if update.action == "assign-uuid"}
        if key not in self._tables and uuids - {self._staged_uuids.get(key)}:
            return _build_error(400, "AssignUuidNotAllowed", "Cannot assign a new UUID")
        return super()._apply_commit(key, commit)

    def _sign_request(self, directory):
        if self.denies_signing:
            return _build_error(403, "ForbiddenException")
        if not self.signs_listings and "list-type=" in request.get_json()["uri"]:
            return _build_error(400, "UriNotS3")
        key_id, _ = self._s3.issue_key(f"s3://bucket/{directory}", 60)
        header = f"AWS4-HMAC-SHA256 Credential={key_id}/20260101/{REGION}/s3/aws4_request"
        return {"uri": request.get_json()["uri"], "headers": {"Authorization": [header]}}

    def _build_table_response(self, location, metadata):
        directory = metadata.location.rpartition("/")[2]
        config = self._store_config | {
            "s3.remote-signing-enabled": "true",
            "s3.signer": "S3V4RestSigner",
            "s3.signer.uri": f"{self.origin}{self.base_path}",
            "s3.signer.endpoint": f"v1/signer/{directory}/v1/aws/s3/sign",
        }
        return super()._build_table_response(location, metadata) | {"config": config}


class NessieServer(_Service):
    """Shows one snapshot, without its parent, and loads `table#instant` from its commit log."""

    base_path = "/iceberg/main"
    clock_offset_seconds = 0

    def __enter__(self):
        self.commit_log = []
        return super().__enter__()

    def _store_metadata(self, key, metadata):
        head = metadata.current_snapshot()
        properties = {"gc.enabled": "false", **metadata.properties}
        properties |= {"nessie.commit.id": uuid.uuid4().hex, "nessie.catalog.content-id": "id"}
        update = {
            "snapshots": [head.model_copy(update={"parent_snapshot_id": None})] if head else [],
            "snapshot_log": metadata.snapshot_log[-1:],
            "metadata_log": [],
            "properties": properties,
        }
        table = super()._store_metadata(key, metadata.model_copy(update=update))
        self.commit_log.append((time.time() + self.clock_offset_seconds, key, table))
        return table

    def _load_table(self, namespace, name):
        name, _, instant = name.partition("#")
        if not instant:
            return super()._load_table(namespace, name)
        limit = datetime.fromisoformat(instant).timestamp()
        key = (*namespace.split("\x1f"), name)
        tables = [table for at, other, table in self.commit_log if other == key and at <= limit]
        if not tables:
            return _build_error(404, "NoSuchTableException")
        return self._build_table_response(*tables[-1])
