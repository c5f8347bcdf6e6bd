"""Prepares the `rows` argument of the write functions."""

from collections.abc import Mapping

from orca_core.commit.sources import FrameSource
from orca_core.ctx import Ctx
from orca_core.errors import InvalidOption
from orca_core.iceberg.arrow import frames
from orca_core.iceberg.arrow.type_hints import TypeHints
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import TableWriteOptions


def add_column_docs(rows: object, docs: Mapping[str, str]) -> object:
    """Attaches descriptions, which a write stores as the docs of the table's columns.

    Args:
        rows: Any value that the write functions accept.
        docs: The description of each column. Names that `rows` lacks are ignored.

    Returns:
        The value to pass as `rows` to a write function.

    Raises:
        InvalidOption: `docs` doesn't map strings to strings.
    """
    if not isinstance(docs, Mapping) or not all(isinstance(doc, str) for doc in docs.values()):
        raise InvalidOption(f"docs must be a dict of descriptions by column name, got {docs!r}.")
    return frames.DocumentedRows(rows, dict(docs))


def create_source(
    ctx: Ctx, handle: TableHandle, rows: object, options: TableWriteOptions
) -> FrameSource:
    """Returns the input of an append or a replace."""
    if frames.is_spark_frame(rows):
        from orca_core.commit.spark_source import SparkSource

        return SparkSource(_add_step_docs(ctx, handle, rows), options)
    return FrameSource(convert_rows(ctx, handle, rows, options), options)


def convert_rows(
    ctx: Ctx, handle: TableHandle, rows: object, options: TableWriteOptions
) -> frames.Rows:
    """Converts `rows` to Arrow, with the types that their library couldn't represent."""
    rows = _add_step_docs(ctx, handle, rows)
    if frames.is_spark_frame(rows):
        from orca_core.commit.spark_source import stream_through_files

        return stream_through_files(rows, handle, options)
    return frames.to_arrow(rows, TypeHints(handle.load_schema, ctx.session.read_types))


def _add_step_docs(ctx: Ctx, handle: TableHandle, rows: object) -> object:
    docs = ctx.session.hooks.get_column_docs(handle.dataset)
    return add_column_docs(rows, docs) if docs else rows
