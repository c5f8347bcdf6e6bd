"""Pickles the op outputs that a table can't reproduce, into one Iceberg table for each output."""

import hashlib
import pickle
from dataclasses import dataclass
from typing import Self

import dagster as dg
import pyarrow as pa
import pyarrow.compute as pc

from orca_core import Ctx, Partitions, tables
from orca_core.errors import SchemaMismatch
from orca_core.orchestrator import Outcome
from orca_core.tables.statistics import scan_snapshot

_CHUNK_BYTES = 16 << 20
_KEY_COLUMN = "orca_partition"


@dataclass(frozen=True)
class StoredValue:
    """The location of a pickle, which Dagster's event log passes to the downstream op."""

    dataset: str
    key: str
    """Separates the run's partitions and the mapping keys in the table."""
    snapshot: str
    digest: str

    @classmethod
    def from_value(
        cls, ctx: Ctx, dataset: str, key: str, output: dg.OutputContext, value: object
    ) -> Self:
        """Commits `value`, in place of the one that an earlier run stored under `key`."""
        try:
            data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise SchemaMismatch(
                f'Output "{output.name}" of {output.step_key}, a {type(value).__name__}, must be '
                f"a frame or a value that can be pickled: {error}."
            ) from error
        digest, offsets = hashlib.sha256(data).hexdigest(), range(0, len(data), _CHUNK_BYTES)
        chunks = [data[offset : offset + _CHUNK_BYTES] for offset in offsets]
        rows = pa.table(
            {
                _KEY_COLUMN: [key] * len(chunks),
                "digest": [digest] * len(chunks),
                "chunk_offset": offsets,
                "chunk": pa.array(chunks, pa.large_binary()),
            }
        )
        ctx.declare_dataset(dataset, write=True)
        outcome = _commit_rows(ctx, dataset, rows, Partitions.from_keys(_KEY_COLUMN, [key]))
        return cls(dataset, key, str(outcome.snapshot_id), digest)

    def load_value(self, ctx: Ctx) -> object:
        ctx.declare_dataset(self.dataset, write=False)
        partitions = Partitions.from_keys(_KEY_COLUMN, [self.key])
        is_match = pc.field("digest") == self.digest
        rows = tables.read(ctx, self.dataset, partition_by=partitions).filter(is_match)
        if not rows.num_rows:
            # Another run has replaced it. A step has one pin on a table, for all of its values.
            scan = scan_snapshot(ctx, self.dataset, int(self.snapshot), partitions)
            rows = scan.to_arrow().filter(is_match)
        chunks = dict(zip(rows["chunk_offset"].to_pylist(), rows["chunk"].to_pylist(), strict=True))
        return pickle.loads(b"".join(chunks[offset] for offset in sorted(chunks)))


def _commit_rows(ctx: Ctx, dataset: str, rows: pa.Table, partitions: Partitions) -> Outcome:
    outcome = tables.replace(ctx, dataset, rows, partition_by=partitions)
    if outcome.status != "skipped":
        return outcome
    # A later run's value stays, and the next replace removes both.
    return tables.append(
        ctx, dataset, rows, always_append=True, partition_by=partitions, on_rerun="append"
    )
