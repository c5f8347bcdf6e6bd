import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from orca_core import errors, tables
from orca_core.iceberg.parquet.reader import DataFileReader
from tests.support.java import JVM_OPTIONS, find_java
from tests.support.rows import find_orphan_files, get_snapshots, read_column
from tests.support.steps import SOURCE, TABLE, make_keyed_rows, run_attempt


def test_no_rows_pass_through_the_driver(lake, spark, monkeypatch):
    with run_attempt(lake, "run") as ctx:
        tables.append(ctx, SOURCE, make_keyed_rows(a=1, b=2, c=3), partition_spec=["k"])
        monkeypatch.delattr(DataFileReader, "stream_file")
        monkeypatch.delattr(DataFileReader, "read_files")
        monkeypatch.delattr("orca_core.commit.sources.write_data_files")
        frame = tables.scan(ctx, SOURCE).to_spark(spark, split_count=2)
        assert frame.rdd.getNumPartitions() == 2
        tables.append(ctx, TABLE, tables.add_column_docs(frame, {"v": "A value"}))
    assert read_column(lake, TABLE) == [1, 2, 3]
    assert lake.catalog.load_table(TABLE).schema().find_field("v").doc == "A value"


def test_value_that_iceberg_cannot_store_is_rejected(lake, spark):
    with run_attempt(lake, "run") as ctx:
        for select in ("parse_json('1') v", "INTERVAL 1 YEAR v", "1 v, 2 v"):
            with pytest.raises(errors.SchemaMismatch, match='"v"'):
                tables.append(ctx, TABLE, spark.sql(f"SELECT {select}"))


def test_speculative_and_killed_task_attempts_double_no_row(lake, tmp_path):
    find_java()
    with run_attempt(lake, "run") as ctx:
        tables.append(ctx, SOURCE, pa.table({"v": [1, 2]}), partition_spec=["v"])
    # The cluster's workers write their logs under SPARK_HOME.
    spark_home = tmp_path / "spark"
    spark_home.mkdir()
    for name in ("bin", "jars", "python"):
        (spark_home / name).symlink_to(Path(pytest.importorskip("pyspark").__file__).parent / name)
    environment = {
        "SPARK_HOME": str(spark_home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
        "JAVA_TOOL_OPTIONS": " ".join(JVM_OPTIONS),
    }
    process = subprocess.run(
        [sys.executable, Path(__file__).with_name("spark_cluster.py"), tmp_path / "lake"],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == 0, process.stderr[-5000:]
    assert "Lost executor" in process.stderr
    (event_log,) = tmp_path.glob("app-*")
    attempts = [
        (event["Task Info"]["Speculative"], event["Task Info"]["Host"])
        for event in map(json.loads, event_log.read_text().splitlines())
        if event["Event"] == "SparkListenerTaskStart"
        and (event["Stage ID"], event["Task Info"]["Index"]) == (0, 1)
    ]
    assert [is_speculative for is_speculative, _ in attempts] == [False, True]
    assert len({host for _, host in attempts}) == 2
    for fault in ("wait_for_second_attempt", "kill_python_worker", "kill_executor"):
        dataset = f"lake.{fault}"
        assert (read_column(lake, dataset), len(get_snapshots(lake, dataset))) == ([1, 2], 1)
        assert find_orphan_files(lake, dataset), f"{fault} left no duplicate file"
