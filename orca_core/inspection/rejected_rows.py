"""Streams the rows that a pre-commit check rejected, which are in no snapshot."""

from collections.abc import Iterator

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.io import load_file_io
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC
from pyiceberg.table import Table
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER

from orca_core import lineage
from orca_core.errors import InvalidOption
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.arrow.cast import cast_to_schema
from orca_core.iceberg.parquet.external_files import ExternalParquetFile
from orca_core.iceberg.table_lookup import find_table
from orca_core.scan import Scan, Selection
from orca_core.state import State
from orca_core.state.rejected_store import RejectedStore


def open_rejected_rows(
    catalog: Catalog, state: State, dataset: str, selection: Selection, run: int | str
) -> pa.RecordBatchReader:
    """Columns are matched by name: the table may never have had the rejected write's schema."""
    table, run_number = find_table(catalog, dataset), lineage.find_run(state, run)
    if (paths := RejectedStore(state).find_paths(dataset, run_number)) is None:
        raise InvalidOption(
            f"Run {run_number} has no rejected rows for {dataset}: no check failed, or maintenance "
            f"has deleted them. `orca runs {run_number}` shows the run's errors."
        )
    if not paths:
        if table is None:
            return pa.RecordBatchReader.from_batches(pa.schema([]), [])
        return Scan.from_snapshot(table, None, None, selection).to_batches()
    io = table.io if table else load_file_io(catalog.properties, paths[0])
    files = [ExternalParquetFile.open(path, io) for path in paths]
    file_schema = pa.unify_schemas(
        [file.input_schema for file in files], promote_options="permissive"
    )
    metadata = new_table_metadata(
        schema_evolution.create_schema(file_schema),
        UNPARTITIONED_PARTITION_SPEC,
        UNSORTED_SORT_ORDER,
        paths[0],
    )
    scan = Scan.from_snapshot(Table((dataset,), metadata, "", io, catalog), None, None, selection)

    def iter_batches() -> Iterator[pa.RecordBatch]:
        for file in files:
            for rows in file.iter_batches(file.input_schema.names):
                cast_rows = cast_to_schema(rows, metadata.schema())
                yield from scan.filter_and_project(cast_rows).to_batches()

    return pa.RecordBatchReader.from_batches(scan.schema, iter_batches())
