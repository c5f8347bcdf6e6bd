"""Redefines a sort order, in catalogs that commit in this process."""

from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata


class ReplaceSortOrder(u.AddSortOrderUpdate):
    """Replaces the sort order that has the same id. The REST protocol has no such update."""


@u._apply_table_update.register(ReplaceSortOrder)
def _replace_sort_order(
    update: ReplaceSortOrder, old: TableMetadata, context: u._TableMetadataUpdateContext
) -> TableMetadata:
    new = update.sort_order
    orders = [new if order.order_id == new.order_id else order for order in old.sort_orders]
    context.add_update(update)
    return old.model_copy(update={"sort_orders": orders})
