"""Encodes and decodes manifests and manifest lists.

PyIceberg's own file classes resolve the Avro schema for each file and compress each entry
separately, which would dominate the cost of a small commit.
"""

import functools
import io
import json
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast, override
from uuid import UUID

from pydantic_core import to_json
from pyiceberg import manifest as iceberg_manifest
from pyiceberg.avro import file as container
from pyiceberg.avro import writer as avro_writer
from pyiceberg.avro.decoder import StreamingBinaryDecoder, new_decoder
from pyiceberg.avro.encoder import BinaryEncoder
from pyiceberg.avro.reader import Reader
from pyiceberg.avro.resolver import (
    construct_reader,
    construct_writer,
    resolve_reader,
    resolve_writer,
)
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.typedef import Record, TableVersion
from pyiceberg.types import (
    BinaryType,
    FixedType,
    IntegerType,
    ListType,
    NestedField,
    PrimitiveType,
    StructType,
)
from pyiceberg.utils.lazydict import LazyDict
from pyiceberg.utils.schema_conversion import AvroSchemaConversion

from orca_core.iceberg.compat.manifest_records import (
    ContentFile,
    copy_file_record,
    get_field,
    set_field,
)

_RECORD_VERSION: TableVersion = 3
"""Records in memory have the fields of this format version."""
_PARTITION_FIELD_ID = 102
_EQUALITY_IDS_FIELD = NestedField(135, "equality_ids", ListType(136, IntegerType()))
"""PyIceberg's elements are longs, which Java fails to read."""
_REFERENCED_DATA_FILE_FIELD_ID = 143
_SCHEMA_KEY = "avro.schema"
_JAVA_FIXED_TYPE_NAME = b'"name":"fixed_'
_HEADER_READER = construct_reader(container.META_SCHEMA, {-1: container.AvroFileHeader})
_HEADER_WRITER = construct_writer(container.META_SCHEMA)


def get_partition_values(file: iceberg_manifest.DataFile) -> tuple[Any, ...]:
    return tuple(file.partition[position] for position in range(len(file.partition)))


def decode_manifest_list(content: bytes) -> list[iceberg_manifest.ManifestFile]:
    return list(_iter_records(content, is_manifest_list=True))


def decode_manifest(
    content: bytes, manifest: iceberg_manifest.ManifestFile
) -> list[iceberg_manifest.ManifestEntry]:
    """Returns all entries, with the values that they inherit from `manifest`."""
    entries = _decode_length_prefixed_entries(content, manifest) or list(
        _iter_records(content, is_manifest_list=False)
    )
    next_row_id = get_field(manifest, "first_row_id")
    for entry in entries:
        if (
            next_row_id is not None
            and entry.status != iceberg_manifest.ManifestEntryStatus.DELETED
            and get_field(entry.data_file, "first_row_id") is None
        ):
            set_field(entry.data_file, "first_row_id", next_row_id)
            next_row_id += entry.data_file.record_count
        if entry.snapshot_id is None:
            # PyIceberg's snapshot_id setter writes to the index of the status field.
            entry[1] = manifest.added_snapshot_id
        iceberg_manifest._inherit_from_manifest(entry, manifest)
        for position, value in enumerate(get_partition_values(entry.data_file)):
            if isinstance(value, UUID):
                # PyIceberg can't compare these with the bytes of new entries.
                entry.data_file.partition[position] = value.bytes
    return entries


def _decode_length_prefixed_entries(
    content: bytes, manifest: iceberg_manifest.ManifestFile
) -> list[iceberg_manifest.ManifestEntry] | None:
    """Returns the entries if their `fixed` partition values are encoded as Avro's `bytes`.

    Java does that since version 1.8, and nothing in the header distinguishes such a file.
    """
    if _JAVA_FIXED_TYPE_NAME not in content:
        return None
    header, blocks = _split_blocks(content)
    schema, codec = _parse_avro_schema(header.meta[_SCHEMA_KEY]), header.compression_codec()
    partition = AvroSchemaConversion().avro_to_iceberg(schema).find_type(_PARTITION_FIELD_ID)
    types = [field.field_type for field in cast(StructType, partition).fields]

    def replace_fixed(node: dict[str, Any]) -> object:
        return "bytes" if node.get("type") == "fixed" and "logicalType" not in node else node

    reader = _build_reader(
        json.dumps(json.loads(json.dumps(schema), object_hook=replace_fixed)), False
    )
    entries = []
    try:
        for count, block in blocks:
            records = StreamingBinaryDecoder(codec.decompress(block) if codec else block)
            entries += [reader.read(records) for _ in range(count)]
    except EOFError, OverflowError, ValueError:
        return None
    has_valid_lengths = all(
        value is None or len(value) == len(field_type)
        for entry in entries
        for field_type, value in zip(types, get_partition_values(entry.data_file), strict=True)
        if isinstance(field_type, FixedType)
    )
    counts = [manifest.added_rows_count, manifest.existing_rows_count, manifest.deleted_rows_count]
    row_count = sum(entry.data_file.record_count for entry in entries)
    has_valid_counts = None in counts or row_count == sum(filter(None, counts))
    return entries if has_valid_lengths and has_valid_counts else None


def _iter_records(content: bytes, is_manifest_list: bool) -> Iterator[Any]:
    header, blocks = _split_blocks(content)
    schema, codec = header.meta[_SCHEMA_KEY], header.compression_codec()
    reader = _build_reader(schema, is_manifest_list)
    # The compiled decoder rounds doubles to floats, so partitions by one take the slow decoder.
    create_decoder = StreamingBinaryDecoder if '"double"' in schema else new_decoder
    for count, block in blocks:
        records = create_decoder(codec.decompress(block) if codec else block)
        yield from (reader.read(records) for _ in range(count))


def _split_blocks(content: bytes) -> tuple[container.AvroFileHeader, list[tuple[int, bytes]]]:
    """Uses the Python decoder, because the compiled one reads past the end of a truncated file."""
    decoder, blocks = StreamingBinaryDecoder(content), []
    try:
        header = _HEADER_READER.read(decoder)
        while decoder.tell() < len(content):
            blocks.append((decoder.read_int(), decoder.read_bytes()))
            if decoder.read(container.SYNC_SIZE) != header.sync:
                raise ValueError("a block doesn't end with the file's sync marker")
    except (EOFError, ValueError) as error:
        raise OSError(f"the Avro file is corrupt or truncated ({error})") from error
    return header, blocks


@functools.lru_cache(maxsize=64)
def _build_reader(avro_schema: str, is_manifest_list: bool) -> Reader:
    file_schema = AvroSchemaConversion().avro_to_iceberg(_parse_avro_schema(avro_schema))
    if is_manifest_list:
        read_schema = iceberg_manifest.MANIFEST_LIST_FILE_SCHEMAS[_RECORD_VERSION]
        record_types: dict[int, Any] = {
            -1: iceberg_manifest.ManifestFile,
            508: iceberg_manifest.PartitionFieldSummary,
        }
        return resolve_reader(
            file_schema, read_schema, record_types, {517: iceberg_manifest.ManifestContent}
        )
    read_schema = iceberg_manifest.MANIFEST_ENTRY_SCHEMAS[_RECORD_VERSION]
    enums: dict[int, Any] = {
        0: iceberg_manifest.ManifestEntryStatus,
        101: iceberg_manifest.FileFormat,
        134: iceberg_manifest.DataFileContent,
    }
    return resolve_reader(
        file_schema,
        read_schema,
        {-1: iceberg_manifest.ManifestEntry, 2: ContentFile},
        enums,
    )


def _parse_avro_schema(text: str) -> Any:
    """Rewrites the partition types that Java writes and PyIceberg doesn't parse."""
    fixed_types: dict[str, object] = {}

    def normalize_node(node: dict[str, Any]) -> dict[str, Any]:
        field_type = node.get("type")
        if field_type == "fixed":
            fixed_types[node["name"]] = node
        elif node.get("logicalType") == "timestamp-nanos":
            del node["logicalType"]
        elif isinstance(field_type, str):
            # A named type is defined once, and later fields refer to it.
            node["type"] = fixed_types.get(field_type, field_type)
        elif isinstance(field_type, list):
            node["type"] = [
                fixed_types.get(member, member) if isinstance(member, str) else member
                for member in field_type
            ]
        return node

    return json.loads(text, object_hook=normalize_node)


@dataclass(frozen=True)
class Encoder:
    """Encodes the manifests and the manifest list of one snapshot."""

    version: TableVersion
    snapshot_id: int
    sequence_number: int
    codec: str

    def encode_manifest(
        self,
        location: str,
        entries: Sequence[iceberg_manifest.ManifestEntry],
        spec: PartitionSpec,
        partition_type: StructType,
        schema: Schema,
    ) -> tuple[iceberg_manifest.ManifestFile, bytes]:
        """Encodes `entries`, which are all of data files or all of delete files."""
        is_data = entries[0].data_file.content == iceberg_manifest.DataFileContent.DATA
        meta = {
            "schema": schema.model_dump_json(),
            "partition-spec": to_json(spec.fields).decode(),
            "partition-spec-id": str(spec.spec_id),
            **({"content": "data" if is_data else "deletes"} if self.version > 1 else {}),
        }
        avro_schema, writer = _build_manifest_writer(self.version, partition_type, is_data)
        records = [
            iceberg_manifest.ManifestEntry(*entry._data[:-1], copy_file_record(entry.data_file))
            for entry in entries
        ]
        content = _encode_file(records, avro_schema, writer, meta | self._common_meta)
        counts = {}
        for status in iceberg_manifest.ManifestEntryStatus:
            row_counts = [e.data_file.record_count for e in entries if e.status == status]
            counts[f"{status.name.lower()}_files_count"] = len(row_counts)
            counts[f"{status.name.lower()}_rows_count"] = sum(row_counts)
        existing_sequence_numbers = (
            entry.sequence_number or 0
            for entry in entries
            if entry.status == iceberg_manifest.ManifestEntryStatus.EXISTING
        )
        manifest = iceberg_manifest.ManifestFile.from_args(
            _RECORD_VERSION,
            manifest_path=location,
            manifest_length=len(content),
            partition_spec_id=spec.spec_id,
            content=iceberg_manifest.ManifestContent(0 if is_data else 1),
            sequence_number=self.sequence_number,
            min_sequence_number=min(existing_sequence_numbers, default=self.sequence_number),
            added_snapshot_id=self.snapshot_id,
            partitions=_summarize_partitions(entries, partition_type),
            **counts,
        )
        return manifest, content

    def encode_manifest_list(
        self,
        manifests: Sequence[iceberg_manifest.ManifestFile],
        parent_id: int | None,
        first_row_id: int | None,
    ) -> tuple[bytes, int]:
        """Returns the file, and the number of row ids assigned from `first_row_id`, if given."""
        meta = {
            "snapshot-id": str(self.snapshot_id),
            "parent-snapshot-id": "null" if parent_id is None else str(parent_id),
            **({"sequence-number": str(self.sequence_number)} if self.version > 1 else {}),
            **({} if first_row_id is None else {"first-row-id": str(first_row_id)}),
        }
        records, row_id_count = [], 0
        for manifest in manifests:
            is_data = manifest.content == iceberg_manifest.ManifestContent.DATA
            if first_row_id is not None and is_data and get_field(manifest, "first_row_id") is None:
                manifest = iceberg_manifest.ManifestFile(*manifest._data)
                set_field(manifest, "first_row_id", first_row_id + row_id_count)
                row_id_count += (manifest.added_rows_count or 0) + (
                    manifest.existing_rows_count or 0
                )
            records.append(manifest)
        schema_and_writer = _build_manifest_list_writer(self.version)
        return _encode_file(records, *schema_and_writer, meta | self._common_meta), row_id_count

    @property
    def _common_meta(self) -> dict[str, str]:
        return {"format-version": str(self.version), "avro.codec": self.codec}


def _summarize_partitions(
    entries: Sequence[iceberg_manifest.ManifestEntry], partition_type: StructType
) -> list[iceberg_manifest.PartitionFieldSummary]:
    summaries = []
    for position, field in enumerate(partition_type.fields):
        statistics = iceberg_manifest.PartitionFieldStats(cast(PrimitiveType, field.field_type))
        for entry in entries:
            statistics.update(entry.data_file.partition[position])
        summaries.append(statistics.to_summary())
    return summaries


def _encode_file(
    records: Sequence[Record], avro_schema: str, writer: avro_writer.Writer, meta: Mapping[str, str]
) -> bytes:
    sync = secrets.token_bytes(container.SYNC_SIZE)
    header = container.AvroFileHeader(container.MAGIC, {**meta, _SCHEMA_KEY: avro_schema}, sync)
    file, block = io.BytesIO(), io.BytesIO()
    _HEADER_WRITER.write(_FastEncoder(file), header)
    if records:
        encoder, codec = _FastEncoder(block), header.compression_codec()
        for record in records:
            writer.write(encoder, record)
        compressed = codec.compress(block.getvalue())[0] if codec else block.getvalue()
        file.writelines(
            [_encode_varint(len(records)), _encode_varint(len(compressed)), compressed, sync]
        )
    return file.getvalue()


@functools.lru_cache(maxsize=64)
def _build_manifest_writer(
    version: TableVersion, partition: StructType, is_data: bool
) -> tuple[str, avro_writer.Writer]:
    # Since version 1.8, Java decodes Avro's `fixed` as `bytes`. Every version decodes `bytes`.
    partition = StructType(
        *(
            field.model_copy(update={"field_type": BinaryType()})
            if isinstance(field.field_type, FixedType)
            else field
            for field in partition.fields
        )
    )

    def build_schema(format_version: TableVersion) -> Schema:
        file_type = iceberg_manifest.DATA_FILE_TYPE[format_version]
        fields = {field.field_id: field for field in file_type.fields}
        fields[_PARTITION_FIELD_ID] = NestedField(
            _PARTITION_FIELD_ID, "partition", partition, required=True
        )
        if format_version > 1:
            fields[_EQUALITY_IDS_FIELD.field_id] = _EQUALITY_IDS_FIELD
        if format_version == 2 and not is_data:
            field_id = _REFERENCED_DATA_FILE_FIELD_ID
            fields[field_id] = NestedField(field_id, "referenced_data_file", "string")
        return iceberg_manifest.manifest_entry_schema_with_data_file(
            format_version, StructType(*fields.values())
        )

    return _build_writer(build_schema(_RECORD_VERSION), build_schema(version), "manifest_entry")


@functools.cache
def _build_manifest_list_writer(version: TableVersion) -> tuple[str, avro_writer.Writer]:
    schemas = iceberg_manifest.MANIFEST_LIST_FILE_SCHEMAS
    return _build_writer(schemas[_RECORD_VERSION], schemas[version], "manifest_file")


def _build_writer(
    record_schema: Schema, file_schema: Schema, name: str
) -> tuple[str, avro_writer.Writer]:
    name_counts: Counter[str] = Counter()

    def rename_duplicate(node: dict[str, Any]) -> dict[str, Any]:
        # Java rejects a second definition of a name, and PyIceberg can't resolve a reference.
        if node.get("type") == "fixed":
            name_counts[node["name"]] += 1
            if (count := name_counts[node["name"]]) > 1:
                node["name"] += f"_copy{count}"
        return node

    avro_schema = AvroSchemaConversion().iceberg_to_avro(file_schema, schema_name=name)
    text = json.dumps(json.loads(json.dumps(avro_schema), object_hook=rename_duplicate))
    return text, _replace_map_writers(resolve_writer(record_schema, file_schema))


def _replace_map_writers(writer: avro_writer.Writer) -> avro_writer.Writer:
    match writer:
        case avro_writer.StructWriter(field_writers=fields):
            return avro_writer.StructWriter(
                tuple((index, _replace_map_writers(child)) for index, child in fields)
            )
        case avro_writer.OptionWriter(option=option):
            return replace(writer, option=_replace_map_writers(option))
        case avro_writer.MapWriter(key_writer=keys, value_writer=values):
            return _StatisticsWriter(keys, values)
    return writer


class _StatisticsWriter(avro_writer.MapWriter):
    """A map from field ids to counts or bounds. An entry has six, each as long as the schema."""

    @override
    def write(self, encoder: BinaryEncoder, val: Mapping[int, int | bytes]) -> None:
        if isinstance(val, LazyDict):
            # Its items() would look each key up in Python.
            val = val._build_dict()
        parts = [_encode_varint(len(val))] if val else []
        for field_id, value in val.items():
            if isinstance(value, int):
                parts += _encode_varint(field_id), _encode_varint(value)
            else:
                parts += _encode_varint(field_id), _encode_varint(len(value)), value
        encoder.write(b"".join(parts) + b"\0")


class _FastEncoder(BinaryEncoder):
    @override
    def write_int(self, integer: int) -> None:
        self._output_stream.write(_encode_varint(integer))


@functools.lru_cache(maxsize=1 << 14)
def _encode_varint(number: int) -> bytes:
    BinaryEncoder(encoded := io.BytesIO()).write_int(number)
    return encoded.getvalue()
