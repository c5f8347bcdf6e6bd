"""Steps that read and write Apache Iceberg tables, and are safe to run again."""

# Some Python builds can't load sqlite3 once PyArrow has loaded an older C++ runtime.
import sqlite3  # noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

from orca_core.ctx import Ctx
from orca_core.errors import Fenced, OrcaError, RunBusy, UndeclaredDataset
from orca_core.model.commits import Outcome
from orca_core.model.partitions import Partitions, Window
from orca_core.model.snapshots import TableSnapshot
from orca_core.recorder import Recorder

if TYPE_CHECKING:
    from orca_core.lake import Lake

__all__ = [
    "Ctx",
    "Fenced",
    "Lake",
    "OrcaError",
    "Outcome",
    "Partitions",
    "Recorder",
    "RunBusy",
    "TableSnapshot",
    "UndeclaredDataset",
    "Window",
]


def __getattr__(name: str) -> Any:
    # SQLAlchemy and PyIceberg take a second to import, which `orca --help` shouldn't pay.
    if name == "Lake":
        return import_module("orca_core.lake").Lake
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
