"""Rejects a second host for a lake that has local parts, which it would duplicate or corrupt.

Each host that uses a directory creates a marker file in it, and a shared registry names the last
one. A directory that has that marker is the same directory, whatever its host or path is now.
"""

import hashlib
import json
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pyiceberg.catalog import Catalog
from pyiceberg.table import Table

from orca_core.errors import InvalidOption
from orca_core.iceberg.catalog_view import get_production_catalog
from orca_core.iceberg.compat import sql_tables
from orca_core.iceberg.file_io import get_local_path, translate_storage_errors
from orca_core.iceberg.snapshot_log import get_summary_properties
from orca_core.model.summary import get_property
from orca_core.orchestrator import LocationRegistry
from orca_core.state import State, lease_store
from orca_core.state.location_store import SqlLocationRegistry

_REMEDY = (
    "To use several hosts, keep Orca's state in Postgres, the catalog in Postgres or a catalog "
    "service, and the warehouse in an object store."
)
_MARKER_DIRECTORY = ".orca-hosts"
_POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class LocalDirectory:
    """Where a host keeps a component of a lake."""

    component_name: str
    """Stored, as the component's key in a registry."""
    path: Path
    host: str = field(default_factory=lambda: socket.gethostname())

    def dumps(self) -> str:
        return json.dumps([self.host, str(self.path)])

    def create_marker(self) -> None:
        marker = self.path / self._marker_path
        with translate_storage_errors(str(self.path)):
            if not marker.exists():
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()

    def validate_same_directory(self, last_location: str | None) -> None:
        """Raises unless this is the directory that was last used, or replaces a deleted one."""
        if last_location is None or last_location == self.dumps():
            return
        host, path = json.loads(last_location)
        last = LocalDirectory(self.component_name, Path(path), host)
        is_deleted = last.host == self.host and not (last.path / last._marker_path).exists()
        if not is_deleted and not (self.path / last._marker_path).exists():
            raise InvalidOption(
                f"The lake's {self.component_name} is in {last.path} on {last.host}, and "
                f"{self.path} on {self.host} would be a second one that knows nothing of it. "
                f"{_REMEDY} If the first no longer exists, replace it with this one by creating "
                f"the empty file {self.path / last._marker_path}"
            )

    def validate_table_writers(self, table: Table, pipeline: str) -> None:
        """Uses the summary of the pipeline's last commit to the table as the registry."""
        summaries = map(get_summary_properties, reversed(table.snapshots()))
        last = next((s for s in summaries if get_property(s, "pipeline") == pipeline), {})
        self.validate_same_directory(get_property(last, "state_directory"))

    @property
    def _marker_path(self) -> Path:
        digest = hashlib.blake2b(self.dumps().encode(), digest_size=8).hexdigest()
        return Path(_MARKER_DIRECTORY, digest)


def check_single_host(directories: Sequence[LocalDirectory], registry: LocationRegistry) -> None:
    if not directories:
        return
    last_locations = registry.get_locations([d.component_name for d in directories])
    changed_locations = {}
    for directory in directories:
        last_location = last_locations.get(directory.component_name)
        directory.create_marker()
        directory.validate_same_directory(last_location)
        if last_location != directory.dumps():
            changed_locations[directory.component_name] = directory.dumps()
    if changed_locations:
        registry.set_locations(changed_locations)


def check_lake(state: State, catalog: Catalog) -> LocalDirectory | None:
    """Checks all that the lake itself can know of other hosts.

    If only the catalog is shared, each table must be checked, so this returns the state directory.
    """
    if state.is_embedded or _get_sqlite_path(catalog):
        _reject_shared_sqlite(state)
    if not state.is_embedded:
        if directories := find_local_directories(state, catalog):
            state.write(lambda db: _check_in_state(SqlLocationRegistry(db), directories))
    elif _get_sqlite_path(catalog) is None:
        directory = _get_state_directory(state)
        directory.create_marker()
        return directory
    return None


def find_local_directories(state: State, catalog: Catalog) -> list[LocalDirectory]:
    directories = [_get_state_directory(state)] if state.is_embedded else []
    if path := _get_sqlite_path(catalog):
        directories.append(
            LocalDirectory(f'catalog "{catalog.name}"', Path(path).absolute().parent)
        )
    warehouse = get_local_path(catalog.properties.get("warehouse", ""))
    if warehouse and not any(Path(warehouse).is_relative_to(d.path) for d in directories):
        directories.append(
            LocalDirectory(f'warehouse of catalog "{catalog.name}"', Path(warehouse))
        )
    # A read-only directory can't diverge.
    return [d for d in directories if os.access(d.path, os.W_OK) or not d.path.exists()]


def _check_in_state(registry: SqlLocationRegistry, directories: Sequence[LocalDirectory]) -> None:
    locations = {directory.component_name: directory.dumps() for directory in directories}
    # Steps that start together on one host needn't wait for each other.
    if registry.get_locations(list(locations)) != locations:
        registry.acquire_lock()
    check_single_host(directories, registry)


def _reject_shared_sqlite(state: State) -> None:
    """A host that was just killed leaves a fresh lease too, so only a new heartbeat is proof."""
    heartbeats = state.read(lease_store.find_remote_heartbeats)
    while heartbeats:
        time.sleep(_POLL_INTERVAL_SECONDS)
        previous, heartbeats = heartbeats, state.read(lease_store.find_remote_heartbeats)
        if new_heartbeats := heartbeats - previous:
            raise InvalidOption(
                f"A process on {new_heartbeats.pop().host} is using this lake, which is partly in "
                f"SQLite. Two hosts would corrupt that file on a shared disk. {_REMEDY}"
            )


def _get_state_directory(state: State) -> LocalDirectory:
    return LocalDirectory("state database", Path(str(state.url.database)).parent)


def _get_sqlite_path(catalog: Catalog) -> str | None:
    """Returns None for a catalog on a server, and an empty string for one in memory."""
    engine = sql_tables.get_engine(get_production_catalog(catalog))
    if engine is None or engine.dialect.name != "sqlite":
        return None
    return (engine.url.database or "").replace(":memory:", "")
