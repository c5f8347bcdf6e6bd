"""Records which asset a table stores, so that no other asset overwrites it."""

from orca_core.errors import InvalidOption
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import PendingTableUpdate
from orca_core.orchestrator import OrchestratorHooks

OWNER_PROPERTY = "orca.asset"


def record_table_owner(
    update: PendingTableUpdate, handle: TableHandle, hooks: OrchestratorHooks
) -> PendingTableUpdate:
    """`update` already has the write's `table_properties`, which can transfer the table."""
    if not (asset := hooks.get_table_owner(handle.dataset)):
        return update
    owner = update.config.metadata.properties.get(OWNER_PROPERTY, asset)
    if owner != asset:
        raise InvalidOption(
            f'{handle} stores the asset "{owner}", so the asset "{asset}" may not write to it. '
            'Nothing was written. Give one of them its own namespace with metadata={"schema": '
            "...}. To transfer the table, materialize this asset once with "
            f'metadata={{"table_properties": {{"{OWNER_PROPERTY}": "{asset}"}}}}.'
        )
    return update.with_properties({OWNER_PROPERTY: asset})
