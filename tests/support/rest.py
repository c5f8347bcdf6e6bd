"""A small Iceberg REST catalog on loopback, with injectable network faults.

It has the routes that a writer needs, and answers as Iceberg's OpenAPI specification says.
"""

import json
import logging
import threading
import time
import uuid
from dataclasses import dataclass
from functools import partial

from flask import Flask, Response, request
from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.io import load_file_io
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.serializers import ToOutputFile
from pyiceberg.table import CommitTableRequest
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.table.update import AssertCreate, update_table_metadata
from werkzeug.serving import make_server

TOKEN = "not-a-real-token"


@dataclass(frozen=True)
class Fault:
    """A fault for the next request to `route`, which is "load", "create" or "commit"."""

    route: str
    status: int | None
    """None truncates the response."""
    commit_timing: str = "never"
    """When a commit applies: "never", "before" the response, or "late", before the next one."""
    retry_after: str | None = None
    delay_seconds: float = 0


class RestServer:
    def __init__(self, warehouse, *, transactions=True, **file_properties):
        self._has_transactions = transactions
        self.faults = []
        self._warehouse = warehouse
        self._file_properties = file_properties
        self._namespaces = set()
        self._tables = {}
        self._delayed_commits = []
        self._lock = threading.Lock()

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        app = Flask(__name__)
        app.before_request(self._authorize_request)
        tables = "/v1/main/namespaces/<namespace>/tables"
        app.get("/v1/config")(self._get_config)
        app.post("/v1/main/namespaces")(self._create_namespace)
        app.post(tables)(self._create_table)
        app.get(f"{tables}/<name>")(self._load_table)
        app.post(f"{tables}/<name>")(self._commit_table)
        app.post("/v1/main/transactions/commit")(self._commit_transaction)
        self._server = make_server("127.0.0.1", 0, app, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.properties = {"uri": f"http://127.0.0.1:{self._server.port}", "token": TOKEN}
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _get_config(self):
        tables = "/v1/{prefix}/namespaces/{namespace}/tables"
        endpoints = ["POST /v1/{prefix}/namespaces", f"POST {tables}"]
        endpoints += [f"GET {tables}/{{table}}", f"POST {tables}/{{table}}"]
        if self._has_transactions:
            endpoints.append("POST /v1/{prefix}/transactions/commit")
        return {"defaults": {}, "overrides": {"prefix": "main"}, "endpoints": endpoints}

    def _create_namespace(self):
        levels = tuple(request.get_json()["namespace"])
        with self._lock:
            if levels[:-1] and levels[:-1] not in self._namespaces:
                return _build_error(404, "NoSuchNamespaceException")
            if levels in self._namespaces:
                return _build_error(409, "AlreadyExistsException")
            self._namespaces.add(levels)
        return {"namespace": levels, "properties": {}}

    def _create_table(self, namespace):
        body = request.get_json()
        key = (*namespace.split("\x1f"), body["name"])
        if fault := self._pop_fault("create"):
            return _build_fault_response(fault)
        if key[:-1] not in self._namespaces:
            return _build_error(404, "NoSuchNamespaceException")
        with self._lock:
            if key in self._tables:
                return _build_error(409, "AlreadyExistsException")
            metadata = new_table_metadata(
                Schema.model_validate(body["schema"]),
                PartitionSpec.model_validate(body["partition-spec"]),
                UNSORTED_SORT_ORDER,
                # As with several real servers, no two creations get the same location.
                body.get("location") or f"{self._warehouse}/{uuid.uuid4()}",
                body["properties"],
            )
            return self._build_table_response(
                *((None, metadata) if body["stage-create"] else self._store_metadata(key, metadata))
            )

    def _load_table(self, namespace, name):
        if fault := self._pop_fault("load"):
            return _build_fault_response(fault)
        with self._lock:
            table = self._tables.get((*namespace.split("\x1f"), name))
        return (
            self._build_table_response(*table)
            if table
            else _build_error(404, "NoSuchTableException")
        )

    def _commit_table(self, namespace, name):
        commit = CommitTableRequest.model_validate_json(request.data)
        return self._run_commit(
            partial(self._apply_commit, (*namespace.split("\x1f"), name), commit)
        )

    def _commit_transaction(self):
        changes = request.get_json()["table-changes"]
        commits = [CommitTableRequest.model_validate_json(json.dumps(c)) for c in changes]
        return self._run_commit(partial(self._apply_transaction, commits))

    def _run_commit(self, apply_commit):
        with self._lock:
            while self._delayed_commits:
                self._delayed_commits.pop()()
            fault = self._pop_fault("commit")
            if fault is None:
                return apply_commit()
            if fault.commit_timing == "before":
                apply_commit()
            elif fault.commit_timing == "late":
                self._delayed_commits.append(apply_commit)
        return _build_fault_response(fault)

    def _apply_transaction(self, commits):
        earlier_tables = dict(self._tables)
        for commit in commits:
            key = (*commit.identifier.namespace.root, commit.identifier.name)
            response = _build_error(404, "NoSuchTableException")
            if key in self._tables:
                response = self._apply_commit(key, commit)
            if isinstance(response, tuple):
                self._tables = earlier_tables
                return response
        return "", 204

    def _apply_commit(self, key, commit):
        location, old_metadata = self._tables.get(key, (None, None))
        if old_metadata is None and not any(
            isinstance(requirement, AssertCreate) for requirement in commit.requirements
        ):
            return _build_error(404, "NoSuchTableException")
        try:
            for requirement in commit.requirements:
                requirement.validate(old_metadata)
            base = old_metadata or MetastoreCatalog._empty_table_metadata()
            new_metadata = update_table_metadata(
                base, commit.updates, old_metadata is None, location
            )
        except CommitFailedException as error:
            return _build_error(409, "CommitFailedException", str(error))
        except ValueError as error:
            return _build_error(400, "BadRequestException", str(error))
        return self._build_table_response(*self._store_metadata(key, new_metadata))

    def _store_metadata(self, key, metadata):
        location = f"{metadata.location}/metadata/{uuid.uuid4()}.metadata.json"
        io = load_file_io(self._file_properties, location)
        ToOutputFile.table_metadata(metadata, io.new_output(location))
        self._tables[key] = location, metadata
        return self._tables[key]

    def _build_table_response(self, location, metadata):
        """Clients learn how to reach the file store only from here, as with vended credentials."""
        metadata_json = json.loads(metadata.model_dump_json())
        return {
            "metadata-location": location,
            "metadata": metadata_json,
            "config": self._file_properties,
        }

    def _pop_fault(self, route):
        return self.faults.pop(0) if self.faults and self.faults[0].route == route else None

    def _authorize_request(self):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return _build_error(401, "NotAuthorizedException")
        return None


def _build_error(status, error_type, message="Injected fault"):
    return {"error": {"message": message, "type": error_type, "code": status}}, status


def _build_fault_response(fault):
    time.sleep(fault.delay_seconds)
    if fault.status is None:
        return Response(iter(["{"]), headers={"Content-Length": "1000"})
    headers = {"Retry-After": fault.retry_after} if fault.retry_after else {}
    return *_build_error(fault.status, "RuntimeException"), headers
