"""What is sent to workers holds the file store's properties, and none of the catalog's."""

import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import PyArrowFileIO

from orca_core import Lake, tables
from orca_core.errors import InvalidOption
from tests.support.rows import read_column

TABLE = "lake.t"
FSSPEC = "pyiceberg.io.fsspec.FsspecFileIO"
CATALOG_SECRETS = dict.fromkeys(
    ["token", "credential", "password", "oauth2-server-uri", "header.X-Key", "glue.session-token"],
    "hunter2",
)


class CustomFileIO(PyArrowFileIO):
    def new_input(self, location):
        assert self.properties["custom.region"] == "north"
        return super().new_input(location)


def open_lake(tmp_path, properties):
    uri = f"sqlite:///{tmp_path}/hunter2.db"
    catalog = SqlCatalog("test", uri=uri, warehouse=f"file://{tmp_path}", **properties)
    catalog.create_namespace("lake")
    return Lake(tmp_path / "lake", catalog=catalog)


def send_to_worker(value):
    pickled = pickle.dumps(value)
    assert b"hunter2" not in pickled
    assert b"store-secret" in pickled
    return pickle.loads(pickled)


@pytest.mark.parametrize(
    "io_class", ["pyiceberg.io.pyarrow.PyArrowFileIO", FSSPEC, f"{__name__}.CustomFileIO"]
)
def test_pickles_hold_no_catalog_setting_and_still_work(tmp_path, io_class):
    store = {
        "py-io-impl": io_class,
        "s3.secret-access-key": "store-secret",
        "custom.region": "north",
    }
    table_properties = {**CATALOG_SECRETS, "write.parquet.compression-codec": "gzip"}
    with open_lake(tmp_path, store | CATALOG_SECRETS) as lake:
        for value in (1, 2):
            with lake.run("write") as run, run.step("step", writes=[TABLE]) as ctx:
                target = tables.target(ctx, TABLE, table_properties=table_properties)
                (file,) = tables.write_files(send_to_worker(target), pa.table({"v": [value]}))
                tables.append_files(ctx, TABLE, send_to_worker(file))
            footer = pq.read_metadata(file.location.removeprefix("file://"))
            assert footer.row_group(0).column(0).compression == "GZIP"
        assert read_column(lake, TABLE) == [1, 2]
        assert table_properties.items() <= lake.catalog.load_table(TABLE).properties.items()
        with lake.run("read") as run, run.step("step", reads=[TABLE]) as ctx:
            scan = tables.scan(ctx, TABLE, where="v > 1")
            expected = scan.to_arrow()
            for part in (scan, *scan.split(1)):
                assert send_to_worker(part).to_arrow() == expected == pa.table({"v": [2]})


def test_remote_signing_is_rejected_since_it_needs_the_catalog_token(tmp_path):
    with (
        open_lake(tmp_path, {"py-io-impl": FSSPEC, "s3.signer": "S3V4RestSigner"}) as lake,
        lake.run("write") as run,
        run.step("step", writes=[TABLE]) as ctx,
        pytest.raises(InvalidOption, match=r"s3\.signer"),
    ):
        pickle.dumps(tables.target(ctx, TABLE))
