"""DuckDB with extensions that are loaded from installed packages, and never downloaded."""

from importlib.resources import files
from pathlib import Path

import duckdb


def connect_with_extensions(*names):
    config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config=config)
    for name in names:
        (path,) = Path(str(files(f"duckdb_extension_{name}"))).rglob("*.duckdb_extension")
        connection.load_extension(str(path))
    return connection


def query_iceberg(table, select="*"):
    """Returns `SELECT {select}` over a PyIceberg table's current snapshot, as Arrow."""
    with connect_with_extensions("avro", "iceberg") as connection:
        query = f"SELECT {select} FROM iceberg_scan(?)"
        return connection.execute(query, [table.metadata_location]).to_arrow_table()
