"""The same table operations in each library, with zstd and otherwise default settings."""

from pathlib import Path

import deltalake
import pyarrow as pa
from pyiceberg.catalog import load_catalog

from orca_core import Lake, tables
from tests.support.duckdb import connect_with_extensions


class Library:
    def __init__(self, directory: Path):
        directory.mkdir(parents=True)
        self.directory = directory

    def measure_size(self, table):
        """The bytes of Parquet in the table's directory."""
        return sum(path.stat().st_size for path in self.directory.glob(f"**/{table}/**/*.parquet"))

    def close(self):
        pass


class Orca(Library):
    """Each operation is a recorded run of one step."""

    def __init__(self, directory):
        super().__init__(directory)
        self._lake = Lake(directory)

    def create_table(self, table, rows, partition_column=None):
        options = {"partition_spec": [partition_column]} if partition_column else {}
        self._write_rows(tables.append, table, rows, **options)

    def append_rows(self, table, rows):
        self._write_rows(tables.append, table, rows)

    def upsert_rows(self, table, rows):
        self._write_rows(tables.upsert, table, rows, join_cols="id")

    def read_rows(self, table, where=None):
        with self._lake.run("bench") as run, run.step("read", reads=[f"lake.{table}"]) as ctx:
            return tables.read(ctx, f"lake.{table}", where=where)

    def close(self):
        self._lake.close()

    def _write_rows(self, write, table, rows, **options):
        with self._lake.run("bench") as run, run.step(table, writes=[f"lake.{table}"]) as ctx:
            write(ctx, f"lake.{table}", rows, **options)


class DeltaRs(Library):
    _PROPERTIES = deltalake.WriterProperties(compression="ZSTD")

    def create_table(self, table, rows, partition_column=None):
        self.append_rows(table, rows, partition_by=partition_column)

    def append_rows(self, table, rows, **options):
        path = self.directory / table
        deltalake.write_deltalake(
            path, rows, mode="append", writer_properties=self._PROPERTIES, **options
        )

    def upsert_rows(self, table, rows):
        merger = deltalake.DeltaTable(self.directory / table).merge(
            rows, "old.id = new.id", "new", "old", writer_properties=self._PROPERTIES
        )
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    def read_rows(self, table, where=None):
        # Its query engine is faster than `to_pyarrow_table`, and uses the page index.
        query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(self.directory / table))
        return pa.table(query.execute(f"SELECT * FROM t WHERE {where or 'true'}").read_all())


class DuckLake(Library):
    def __init__(self, directory):
        super().__init__(directory)
        self._connection = connect_with_extensions("ducklake")
        self._connection.execute(f"ATTACH 'ducklake:{directory}/catalog.ducklake' AS lake")
        self._connection.execute("CALL lake.set_option('parquet_compression', 'zstd')")

    def create_table(self, table, rows, partition_column=None):
        self._execute_statement(f"CREATE TABLE lake.{table} AS FROM source LIMIT 0", rows)
        if partition_column:
            self._execute_statement(
                f"ALTER TABLE lake.{table} SET PARTITIONED BY ({partition_column})", rows
            )
        self.append_rows(table, rows)

    def append_rows(self, table, rows):
        self._execute_statement(f"INSERT INTO lake.{table} FROM source", rows)

    def upsert_rows(self, table, rows):
        actions = "WHEN MATCHED THEN UPDATE WHEN NOT MATCHED THEN INSERT"
        self._execute_statement(f"MERGE INTO lake.{table} USING source USING (id) {actions}", rows)

    def read_rows(self, table, where=None):
        query = f"FROM lake.{table} WHERE {where or 'true'}"
        return self._connection.execute(query).to_arrow_table()

    def close(self):
        self._connection.close()

    def _execute_statement(self, statement, rows):
        # DuckDB scans one record batch on one thread.
        batches = rows.to_batches(max_chunksize=122_880)
        self._connection.register("source", pa.Table.from_batches(batches)).execute(statement)


class PyIceberg(Library):
    """The calls that dagster-iceberg makes, without a Dagster run. Its upsert takes minutes."""

    def __init__(self, directory):
        super().__init__(directory)
        self._catalog = load_catalog(
            "bench", uri=f"sqlite:///{directory}/catalog.db", warehouse=f"file://{directory}"
        )
        self._catalog.create_namespace("lake")

    def create_table(self, table, rows, partition_column=None):
        created_table = self._catalog.create_table(f"lake.{table}", rows.schema)
        if partition_column:
            created_table.update_spec().add_identity(partition_column).commit()
        created_table.append(rows)

    def append_rows(self, table, rows):
        self._catalog.load_table(f"lake.{table}").append(rows)

    def read_rows(self, table, where=None):
        return self._catalog.load_table(f"lake.{table}").scan(where or "true").to_arrow()

    def close(self):
        self._catalog.close()


LIBRARIES = {"Orca": Orca, "delta-rs": DeltaRs, "DuckLake": DuckLake, "dagster-iceberg": PyIceberg}
