"""After a delete and maintenance with no retention, no file of the lake has the erased values."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.avro.file import AvroFile
from pyiceberg.io.pyarrow import PyArrowFileIO

from tests.core.tables.steps import T, delete, upsert
from tests.support.merges import CDC_OPTIONS, NO_RETENTION, parametrize_modes
from tests.support.rows import read_column

# They are short, and the extremes of their columns, so that bounds hold them in full.
ERASED_EMAIL, ERASED_NAME = "aaann-erased", "zzz-erased"


def find_files_with_erased_values(directory):
    """Searches each file's name and bytes, and the decompressed content of Parquet and Avro."""
    paths = []
    for path in directory.rglob("*"):
        content = str(path.relative_to(directory)).encode()
        if path.is_file():
            content += path.read_bytes()
        if path.suffix == ".parquet":
            content += repr(pq.ParquetFile(path).read().to_pylist()).encode()
        elif path.suffix == ".avro":
            with AvroFile(PyArrowFileIO().new_input(str(path))) as records:
                content += repr(list(records)).encode()
        if ERASED_EMAIL.encode() in content or ERASED_NAME.encode() in content:
            paths.append(path)
    return paths


@parametrize_modes
@pytest.mark.parametrize("partition_spec", [None, ["email"]])
@pytest.mark.parametrize("is_event", [False, True])
def test_erased_values_are_in_no_file(lake, tmp_path, mode, partition_spec, is_event):
    def merge_people(lsn, operation, **names):
        rows = {"email": list(names), "name": list(names.values())}
        rows |= {"lsn": [lsn] * len(names), "op": [operation] * len(names)}
        properties = {"write.merge.mode": mode, "write.delete.mode": mode}
        layout = {"partition_spec": partition_spec, "table_properties": properties}
        upsert(lake, pa.table(rows), "email", **layout, **CDC_OPTIONS)

    others = {f"person-{number}": "name" for number in range(10)}
    merge_people(1, "I", **{ERASED_EMAIL: ERASED_NAME}, **others)
    merge_people(2, "U", **{ERASED_EMAIL: f"{ERASED_NAME}-2", "person-0": "other"})
    if is_event:
        merge_people(3, "D", **{ERASED_EMAIL: ERASED_NAME})
    else:
        delete(lake, f"email = '{ERASED_EMAIL}'")
    assert {".avro", ".parquet"} <= {p.suffix for p in find_files_with_erased_values(tmp_path)}

    lake.maintain(T, **NO_RETENTION)

    assert find_files_with_erased_values(tmp_path) == []
    merge_people(1, "I", **{ERASED_EMAIL: ERASED_NAME})
    assert read_column(lake, T, "email") == list(others)
