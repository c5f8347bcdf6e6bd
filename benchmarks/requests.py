"""Requests to the file store, catalog and state database: `python -m benchmarks.requests`."""

import logging
import tempfile
from collections import Counter
from pathlib import Path

import click
import sqlalchemy as sa

from benchmarks import data
from benchmarks.data import DAYS
from benchmarks.implementations import IMPLEMENTATIONS
from orca_core.iceberg.compat.metadata_files import clear_metadata_cache
from tests.support.s3 import S3

counts = Counter()


class RequestCountingHandler(logging.Handler):
    def emit(self, record):
        counts["files"] += 1


@sa.event.listens_for(sa.Engine, "before_cursor_execute")
def count_statement(connection, _cursor, statement, *_):
    if not statement.startswith("BEGIN"):
        counts[Path(connection.engine.url.database or "").stem] += 1


def iter_jobs(implementation, day_count):
    days, keys = data.split_by_day(data.load_flights()), DAYS[:day_count]

    def write_day(key, id_offset=0):
        implementation.write_table("days", data.offset_ids(days[key], id_offset), [key])

    for key in keys:
        write_day(key)
    yield "Add a day", lambda: write_day(DAYS[day_count])
    yield "Replace a day", lambda: write_day(keys[day_count // 2], id_offset=1)
    yield "Read a day", lambda: implementation.read_table("days", [keys[day_count // 3]])
    yield f"Read {day_count} days", lambda: implementation.read_table("days", keys)


@click.command(help=__doc__)
@click.option("--days", "day_count", type=click.IntRange(1, len(DAYS) - 1), default=60)
def main(day_count):
    print("| Job | Library | Files | Catalog | State |\n|---|---|---|---|---|")
    with S3() as s3, tempfile.TemporaryDirectory() as directory:
        server_log = logging.getLogger("werkzeug")
        server_log.handlers, server_log.propagate = [RequestCountingHandler()], False
        server_log.setLevel(logging.INFO)
        for name in ("dagster-iceberg", "IO manager"):
            home = Path(directory, name)
            home.mkdir()
            properties = {"uri": f"sqlite:///{home}/catalog.db", **s3.create_warehouse()}
            for title, job in iter_jobs(IMPLEMENTATIONS[name](home, properties), day_count):
                counts.clear()
                clear_metadata_cache()
                job()
                cells = (title, name, counts["files"], counts["catalog"], counts["state"])
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
