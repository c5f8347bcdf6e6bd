"""A PyIceberg scan that finds NaN rows."""

from collections.abc import Iterator
from typing import override

import pyarrow as pa
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.expressions.visitors import bind, extract_field_ids
from pyiceberg.io.pyarrow import ArrowScan, expression_to_pyarrow, schema_to_pyarrow
from pyiceberg.schema import Schema, prune_columns
from pyiceberg.table import DataScan, FileScanTask


class PostFilteredScan(DataScan):
    """Skips files by `row_filter`, but no row groups.

    Parquet's bounds exclude NaN. If they are equal, Arrow assumes that every row has that value.
    """

    @override
    def to_arrow(self) -> pa.Table:
        return self.to_arrow_batch_reader().read_all()

    @override
    def to_arrow_batch_reader(self) -> pa.RecordBatchReader:
        schema = schema_to_pyarrow(self.projection())
        return pa.RecordBatchReader.from_batches(schema, self._iter_batches(schema))

    @override
    def count(self) -> int:
        return sum(batch.num_rows for batch in self.update(limit=None).to_arrow_batch_reader())

    def _iter_batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        import pyarrow.dataset as ds

        table_schema, limit = self.table_metadata.schema(), self.limit
        row_filter = bind(table_schema, self.row_filter, self.case_sensitive)
        columns = {"mask": expression_to_pyarrow(row_filter, table_schema)}
        filter_schema = prune_columns(table_schema, extract_field_ids(row_filter))
        for task in self.plan_files():
            rows = self._read_file(task, self.projection()).cast(schema)
            if filter_schema.fields:
                masks = ds.dataset(self._read_file(task, filter_schema)).to_table(columns=columns)
                rows = rows.filter(masks["mask"])
            yield from rows[:limit].to_batches()
            if limit is not None and (limit := limit - rows.num_rows) <= 0:
                return

    def _read_file(self, task: FileScanTask, schema: Schema) -> pa.Table:
        return ArrowScan(self.table_metadata, self.io, schema, AlwaysTrue()).to_table([task])
