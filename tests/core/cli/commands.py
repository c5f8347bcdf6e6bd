"""Runs the `orca` command, and writes the tables that its tests look at."""

import json
import shlex

import pyarrow as pa
from click.testing import CliRunner

from orca_core import tables
from orca_core.cli import main


def invoke_orca(line, code=0, answer=None, **variables):
    result = CliRunner().invoke(
        main, shlex.split(line), input=answer, env=variables, catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return result


def load_json_output(line):
    def reject_constant(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(invoke_orca(f"{line} --format json").stdout, parse_constant=reject_constant)


def write_rows(lake, dataset, rows, write=tables.append, reads=(), keys=(), **options):
    """Runs a new run of one step, and returns the write's outcome."""
    with (
        lake.run("load", partitions=keys) as run,
        run.step(dataset, reads=reads, writes=[dataset]) as ctx,
    ):
        for source in reads:
            tables.read(ctx, source)
        return write(ctx, dataset, pa.table(rows), **options)


def read_ids(lake, dataset, **options):
    return sorted(lake.read(dataset, **options)["id"].to_pylist())
