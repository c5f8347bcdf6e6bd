"""Partition values in manifests, as Iceberg's Java implementation writes and expects them."""

import json
import re
from decimal import Decimal
from pathlib import Path

import mmh3
import pyarrow as pa
from pyiceberg.transforms import BucketTransform, IdentityTransform

from orca_core.iceberg.compat import avro
from orca_core.iceberg.file_io import get_local_path
from tests.core.tables.snapshots import load_manifests
from tests.core.tables.steps import append, create, load_table, read
from tests.support.duckdb import query_iceberg


def test_a_decimal_is_bucketed_by_its_minimal_twos_complement(lake):
    encodings = {"-1.28": b"\x80", "-327.68": b"\x80\0", "1.28": b"\0\x80", "0.00": b"\0"}
    rows = pa.table({"price": pa.array(map(Decimal, encodings), pa.decimal128(9, 2))})
    create(lake, rows.schema, ("price", BucketTransform(1000)))
    append(lake, rows)
    assert {file.file.partition[0] for file in load_manifests(lake).find_files()} == {
        (mmh3.hash(encoded) & 0x7FFFFFFF) % 1000 for encoded in encodings.values()
    }
    for text in encodings:
        assert read(lake, where=f"price = {text}")["price"].to_pylist() == [Decimal(text)]


def test_partition_fields_of_one_named_type_define_it_once_and_may_refer_to_it(lake):
    rows = pa.table({name: [Decimal(value)] for name, value in (("a", "1.5"), ("b", "2.5"))})
    create(lake, rows.schema, ("a", IdentityTransform()), ("b", IdentityTransform()))
    append(lake, rows)
    assert query_iceberg(load_table(lake)).to_pylist() == rows.to_pylist()
    (manifest,) = load_manifests(lake).manifests
    path = Path(get_local_path(manifest.manifest_path))
    content = path.read_bytes()
    first, second = re.findall(rb'\{"type": "fixed"[^}]*\}', content)
    name = json.loads(first)["name"]
    assert name != json.loads(second)["name"]

    content = content.replace(second, json.dumps(name).encode().ljust(len(second)))
    (entry,) = avro.decode_manifest(content, manifest)
    assert avro.get_partition_values(entry.data_file) == (Decimal("1.5"), Decimal("2.5"))
