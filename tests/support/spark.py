"""A local Spark session with Iceberg's runtime, bound to loopback."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.support.java import JVM_OPTIONS, find_java, list_jars


@contextmanager
def start_spark(directory):
    """Yields a session that has no Iceberg catalog yet, and keeps its files in `directory`."""
    find_java()
    sql = pytest.importorskip("pyspark.sql")
    configuration = {
        "spark.master": "local[2]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "1g",
        "spark.driver.extraClassPath": os.pathsep.join(list_jars("spark")),
        "spark.driver.extraJavaOptions": " ".join(JVM_OPTIONS),
        "spark.local.dir": str(directory),
        "spark.log.level": "ERROR",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.default.parallelism": "1",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": str(directory / "warehouse"),
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        # On a few rows, these cost more than they save.
        "spark.sql.adaptive.enabled": "false",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        "spark.sql.ui.explainMode": "simple",
    }
    environment = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    with mock.patch.dict(os.environ, environment):
        session = sql.SparkSession.builder.config(map=configuration).getOrCreate()
    try:
        yield session
    finally:
        session.stop()


def connect_catalog(spark, catalog):
    """Returns a new session whose current catalog is PyIceberg's SQLite or REST `catalog`."""
    if catalog.properties.get("type") == "rest":
        properties = {"type": "rest", "uri": catalog.properties["uri"]}
    else:
        properties = {
            "type": "jdbc",
            "uri": f"jdbc:sqlite:{catalog.engine.url.database}",
            "warehouse": catalog.properties["warehouse"],
        }
    session = spark.newSession()
    # The rows of a SQL catalog hold its name, so both clients must use the same one.
    prefix = f"spark.sql.catalog.{catalog.name}"
    session.conf.set(prefix, "org.apache.iceberg.spark.SparkCatalog")
    for name, value in {**properties, "cache-enabled": "false"}.items():
        session.conf.set(f"{prefix}.{name}", value)
    session.sql(f"SET CATALOG {catalog.name}")
    return session
