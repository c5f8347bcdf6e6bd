"""The REST catalog with the routes that maintenance and environments need: listing and dropping."""

from flask import request

from tests.support.rest import RestServer, _build_error


class ManagedRestServer(RestServer):
    def __enter__(self):
        app = super().__enter__()._server.app
        self._namespace_properties = {}
        namespace = "/v1/main/namespaces/<namespace>"
        app.get("/v1/main/namespaces", endpoint="list namespaces")(self._list_child_namespaces)
        app.get(namespace, endpoint="load namespace")(self._load_namespace)
        app.delete(namespace, endpoint="drop namespace")(self._drop_namespace)
        app.get(f"{namespace}/tables", endpoint="list tables")(self._list_namespace_tables)
        app.delete(f"{namespace}/tables/<name>", endpoint="drop table")(self._drop_table_entry)
        return self

    def _get_config(self):
        config, namespaces = super()._get_config(), "/v1/{prefix}/namespaces"
        namespace = f"{namespaces}/{{namespace}}"
        config["endpoints"] += [f"GET {namespaces}", f"GET {namespace}", f"DELETE {namespace}"]
        config["endpoints"] += [f"GET {namespace}/tables", f"DELETE {namespace}/tables/{{table}}"]
        return config

    def _create_namespace(self):
        body = request.get_json()
        self._namespace_properties.setdefault(tuple(body["namespace"]), body.get("properties", {}))
        return super()._create_namespace()

    def _list_child_namespaces(self):
        parent = tuple(filter(None, request.args.get("parent", "").split("\x1f")))
        return {"namespaces": [levels for levels in self._namespaces if levels[:-1] == parent]}

    def _load_namespace(self, namespace):
        if (levels := tuple(namespace.split("\x1f"))) not in self._namespaces:
            return _build_error(404, "NoSuchNamespaceException")
        return {"namespace": levels, "properties": self._namespace_properties.get(levels, {})}

    def _drop_namespace(self, namespace):
        levels = tuple(namespace.split("\x1f"))
        if any(key[:-1] == levels for key in (*self._tables, *self._namespaces)):
            return _build_error(409, "NamespaceNotEmptyException")
        self._namespaces.discard(levels)
        self._namespace_properties.pop(levels, None)
        return "", 204

    def _list_namespace_tables(self, namespace):
        levels = tuple(namespace.split("\x1f"))
        names = [key[-1] for key in self._tables if key[:-1] == levels]
        return {"identifiers": [{"namespace": levels, "name": name} for name in names]}

    def _drop_table_entry(self, namespace, name):
        if self._tables.pop((*namespace.split("\x1f"), name), None) is None:
            return _build_error(404, "NoSuchTableException")
        return "", 204
