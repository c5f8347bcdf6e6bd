"""An incremental pipeline on a change feed, and what a rebuild from scratch would give.

feed -> EVENTS -> ACCOUNTS -> TOTALS -> DELTAS, and feed -> (ENTRIES, BALANCE) in one transaction.
The expected rows are computed from the feed alone.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from random import Random

import pyarrow as pa

from orca_core import tables
from orca_core.errors import CheckFailed

EVENTS, ACCOUNTS, TOTALS = "lake.events", "lake.accounts", "lake.totals"
DELTAS, ENTRIES, BALANCE = "lake.deltas", "lake.entries", "lake.balance"
PAGE_SIZE = 3
CORRUPT_AMOUNT = -1


def _build_schema(*names):
    return pa.schema({name: pa.string() if name == "op" else pa.int64() for name in names})


SCHEMAS = {
    EVENTS: _build_schema("position", "lsn", "op", "id", "amount"),
    ACCOUNTS: _build_schema("lsn", "id", "amount"),
    TOTALS: _build_schema("bucket", "total"),
    DELTAS: _build_schema("bucket", "delta"),
    ENTRIES: _build_schema("position", "amount"),
    BALANCE: _build_schema("bucket", "total"),
}


def build_table(dataset, rows):
    return pa.Table.from_pylist(list(rows), SCHEMAS[dataset])


@cache
def get_event(position):
    """Events arrive repeated and out of order. The ids advance, so that a wrong row remains."""
    lsn = max(0, position - Random(position).randint(0, 15))
    random = Random(f"lsn {lsn}")
    return {
        "position": position,
        "lsn": lsn,
        "op": random.choice("UDU"),
        "id": lsn // 10 + random.randint(0, 1),
        "amount": random.randint(1, 999),
    }


def _sum_by_bucket(amounts):
    totals = Counter()
    for key, amount in amounts:
        totals[key % 2] += amount
    return totals


def _build_total_rows(totals):
    return [{"bucket": bucket, "total": total} for bucket, total in totals.items()]


def rebuild_rows(dataset, event_count):
    """Returns `normalize_rows` of a table that is computed from the first `event_count` events."""
    events = [get_event(position) for position in range(event_count)]
    latest = {event["id"]: event for event in sorted(events, key=lambda event: event["lsn"])}
    accounts = [event for event in latest.values() if event["op"] != "D"]
    if dataset in (TOTALS, DELTAS):
        totals = _sum_by_bucket((account["id"], account["amount"]) for account in accounts)
        return normalize_rows(TOTALS, _build_total_rows(totals))
    if dataset == BALANCE:
        return compute_balance(events)
    return normalize_rows(dataset, accounts if dataset == ACCOUNTS else events)


def compute_balance(entries):
    totals = _sum_by_bucket((entry["position"], entry["amount"]) for entry in entries)
    return normalize_rows(BALANCE, _build_total_rows(totals))


def normalize_rows(dataset, rows):
    """Returns sorted tuples. DELTAS is summed, because its rows depend on the batch boundaries."""
    if dataset == DELTAS:
        totals = _sum_by_bucket((row["bucket"], row["delta"]) for row in rows)
        return normalize_rows(TOTALS, _build_total_rows(totals))
    names = SCHEMAS[dataset].names
    return sorted(tuple(row[name] for name in names) for row in rows if row.get("total") != 0)


@dataclass(frozen=True)
class Feed:
    """The source as one attempt sees it."""

    event_count: int
    is_corrupt: bool = False
    """Whether the last event has `CORRUPT_AMOUNT`."""

    def fetch_events(self, start, limit=None):
        end = min(self.event_count, start + limit) if limit else self.event_count
        events = [get_event(position) for position in range(start, end)]
        if events and self.is_corrupt and end == self.event_count:
            events[-1] = events[-1] | {"amount": CORRUPT_AMOUNT}
        return events


def reject_corrupt_rows(ctx, datasets):
    """The pre-commit check."""
    for dataset in {EVENTS, ENTRIES}.intersection(datasets):
        if any(row["amount"] == CORRUPT_AMOUNT for row in tables.read(ctx, dataset).to_pylist()):
            raise CheckFailed(f"{dataset} has the amount {CORRUPT_AMOUNT}.")


def ingest_events(ctx, feed):
    position = tables.get_checkpoint(ctx, EVENTS) or 0
    while events := feed.fetch_events(position, PAGE_SIZE):
        position += len(events)
        tables.append(ctx, EVENTS, build_table(EVENTS, events), checkpoint=position)


def merge_accounts(ctx, _feed):
    events = tables.read(ctx, EVENTS, incremental=True, columns=["lsn", "op", "id", "amount"])
    tables.upsert(ctx, ACCOUNTS, events, "id", sequence_by="lsn", delete_when="op = 'D'")


def _read_signed_changes(ctx, dataset, key_column, value_column):
    return [
        (row[key_column], row[value_column] * (1 if row["_change_type"] == "INSERT" else -1))
        for row in tables.read_changes(ctx, dataset).to_pylist()
    ]


def _add_to_totals(ctx, dataset, amounts):
    deltas = _sum_by_bucket(amounts)
    stored = {row["bucket"]: row["total"] for row in tables.read(ctx, dataset).to_pylist()}
    totals = {bucket: stored.get(bucket, 0) + delta for bucket, delta in deltas.items()}
    tables.upsert(ctx, dataset, build_table(dataset, _build_total_rows(totals)), "bucket")


def aggregate_totals(ctx, _feed):
    _add_to_totals(ctx, TOTALS, _read_signed_changes(ctx, ACCOUNTS, "id", "amount"))


def log_deltas(ctx, _feed):
    changes = _read_signed_changes(ctx, TOTALS, "bucket", "total")
    rows = ({"bucket": bucket, "delta": delta} for bucket, delta in changes)
    tables.append(ctx, DELTAS, build_table(DELTAS, rows))


def post_entries(ctx, feed):
    """Writes ENTRIES twice, and adds the staged rows to BALANCE, which has no checkpoint."""
    with tables.transaction(ctx):
        start = tables.get_checkpoint(ctx, ENTRIES) or 0
        if not (events := feed.fetch_events(start)):
            return
        tables.append(ctx, ENTRIES, build_table(ENTRIES, events[:1]))
        tables.append(ctx, ENTRIES, build_table(ENTRIES, events[1:]), checkpoint=feed.event_count)
        staged = tables.read(ctx, ENTRIES, where=f"position >= {start}").to_pylist()
        _add_to_totals(ctx, BALANCE, ((row["position"], row["amount"]) for row in staged))


@dataclass(frozen=True)
class Step:
    function: object
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    @property
    def name(self):
        return self.function.__name__


INGEST = Step(ingest_events, (), (EVENTS,))
MERGE = Step(merge_accounts, (EVENTS,), (ACCOUNTS,))
AGGREGATE = Step(aggregate_totals, (ACCOUNTS, TOTALS), (TOTALS,))
LOG = Step(log_deltas, (TOTALS,), (DELTAS,))
POST = Step(post_entries, (ENTRIES, BALANCE), (ENTRIES, BALANCE))
CHAIN = (INGEST, MERGE, AGGREGATE, LOG)


def read_both_tables(lake, datasets):
    """Returns ENTRIES' sums and BALANCE, as a step sees them that reads `datasets` in order."""
    with lake.run("report") as run, run.step("read", reads=datasets) as ctx:
        rows = {dataset: tables.read(ctx, dataset).to_pylist() for dataset in datasets}
    return compute_balance(rows[ENTRIES]), normalize_rows(BALANCE, rows[BALANCE])
