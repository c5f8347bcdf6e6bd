"""Private names of PyIceberg are used in `orca_core.iceberg.compat` only."""

import ast
from pathlib import Path

import pytest

import orca_core

PACKAGE_DIRECTORY = Path(orca_core.__file__).parent
# The documented interfaces of fsspec's file systems and of named tuples have these.
DOCUMENTED_NAMES = {"_strip_protocol", "_asdict", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and (not name.endswith("__") or name.startswith("__pydantic"))


def find_private_names(source):
    """Returns private PyIceberg imports, and private attributes that `source` does not define."""
    used_names, defined_names = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                prefix = [node.module] if getattr(node, "module", None) else []
                get_data_paths = (".".join([*prefix, alias.name]).split(".") for alias in aliases)
                used_names.update(
                    part for path in get_data_paths if path[0] == "pyiceberg" for part in path
                )
            case ast.FunctionDef(name=name):
                defined_names.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                continue
            case ast.Attribute(attr=name):
                used_names.add(name)
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr"), args=[_, ast.Constant(name), *_]
            ):
                used_names.add(name)
    return set(filter(is_private, used_names - defined_names))


def test_only_compat_uses_private_names():
    names_by_module = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix(): find_private_names(path.read_text())
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    assert names_by_module["iceberg/compat/private_api.py"]
    violations = {
        module: names - DOCUMENTED_NAMES
        for module, names in names_by_module.items()
        if not module.startswith("iceberg/compat/")
    }
    assert {module: names for module, names in violations.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import pyiceberg.utils._compat",
        "from pyiceberg.io.pyarrow import _read_deletes",
        "def load():\n    from pyiceberg._internal import table",
        "table.transaction()._updates",
        "snapshot.summary.__pydantic_private__",
        "getattr(schema, '_lazy_id_to_field')",
    ],
)
def test_each_form_of_private_access_is_detected(source):
    assert find_private_names(source)
