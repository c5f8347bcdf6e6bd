"""Reads and writes position deletes: Parquet files, or deletion vectors in format version 3."""

import uuid
from collections.abc import Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat

from orca_core.errors import UnsupportedTable
from orca_core.iceberg import deletion_vectors
from orca_core.iceberg.arrow.constants import repeat_constant
from orca_core.iceberg.compat import private_api
from orca_core.iceberg.compat.manifest_records import ContentFile, get_field
from orca_core.iceberg.delete_index import (
    FILE_PATH_FIELD_ID,
    POSITION_FIELD_ID,
    get_referenced_path,
    is_equality_delete,
)
from orca_core.iceberg.file_io import (
    UncommittedFiles,
    map_concurrently,
    read_bytes,
    translate_storage_errors,
)
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.table_config import FIELD_ID_KEY, TableConfig

_DELETE_SCHEMA = pa.schema(
    [
        pa.field(
            "file_path",
            pa.dictionary(pa.int8(), pa.string()),
            nullable=False,
            metadata={FIELD_ID_KEY: str(FILE_PATH_FIELD_ID)},
        ),
        pa.field(
            "pos", pa.int64(), nullable=False, metadata={FIELD_ID_KEY: str(POSITION_FIELD_ID)}
        ),
    ]
)


class PositionDeleteReader:
    """Caches the delete files that several data files share."""

    def __init__(self, config: TableConfig) -> None:
        self._config = config
        self._shared_positions: dict[DataFile, dict[str, pa.ChunkedArray]] = {}

    def read_positions(self, path: str, delete_files: Iterable[DataFile]) -> pa.ChunkedArray:
        """Returns the positions that `delete_files` delete from the data file at `path`."""
        chunks = []
        for file in delete_files:
            with translate_storage_errors(file.file_path):
                chunks += self._read_chunks(path, file)
        return pa.chunked_array(chunks, pa.int64())

    def _read_chunks(self, path: str, file: DataFile) -> list[pa.Array]:
        if file.file_format == FileFormat.PUFFIN:
            with self._config.io.new_input(file.file_path).open() as stream:
                stream.seek(get_field(file, "content_offset"))
                blob = stream.read(get_field(file, "content_size_in_bytes"))
            return [deletion_vectors.decode_blob(blob)]
        if file.file_format == FileFormat.AVRO:
            raise UnsupportedTable(
                f"The delete file {file.file_path} is in Avro, which Orca can't read. Compact the "
                "table with the engine that wrote it."
            )
        if file.file_format == FileFormat.PARQUET and get_referenced_path(file):
            content = pa.BufferReader(read_bytes(self._config.io, file.file_path))
            return list(pq.ParquetFile(content).read(["pos"], use_threads=False)["pos"].chunks)
        if file not in self._shared_positions:
            self._shared_positions[file] = private_api.read_position_deletes(self._config.io, file)
        positions = self._shared_positions[file].get(path)
        return [] if positions is None else list(positions.chunks)


def write_position_deletes(
    positions: Mapping[LiveDataFile, pa.Array | pa.ChunkedArray],
    config: TableConfig,
    uncommitted_files: UncommittedFiles,
) -> tuple[list[DataFile], list[DataFile]]:
    """Writes and syncs one delete file for each data file that has `positions` to delete.

    Returns the new delete files, and the earlier ones whose positions they include and replace.
    """
    if config.metadata.format_version == 1:
        raise UnsupportedTable(
            f"The table at {config.location} has format version 1, which has no delete files."
        )
    is_vector = config.metadata.format_version >= 3
    reader, prefix = PositionDeleteReader(config), uuid.uuid4().hex
    replaced = {
        live_file: [file for file in live_file.deletes if get_referenced_path(file)]
        for live_file, file_positions in positions.items()
        if len(file_positions)
    }

    def write_file(job: tuple[int, LiveDataFile]) -> DataFile:
        file_number, live_file = job
        # Readers ignore all other position deletes of a data file that has a deletion vector.
        earlier_files = [
            file
            for file in (live_file.deletes if is_vector else replaced[live_file])
            if not is_equality_delete(file)
        ]
        chunks = [
            *pa.chunked_array(positions[live_file].cast(pa.int64())).chunks,
            *reader.read_positions(live_file.path, earlier_files).chunks,
        ]
        # Earlier files can overlap, and removing adjacent repeats is quicker than hashing.
        merged = pc.run_end_encode(pa.concat_arrays(chunks).sort()).values
        content, fields = (_encode_vector if is_vector else _encode_parquet)(live_file.path, merged)
        location = config.locations.new_data_location(
            f"{prefix}-{file_number:05}-deletes.{'puffin' if is_vector else 'parquet'}"
        )
        with uncommitted_files.open_output(config.io, location) as stream:
            stream.write(content)
        file = ContentFile.from_args(
            3,
            content=DataFileContent.POSITION_DELETES,
            file_path=location,
            partition=live_file.file.partition,
            record_count=len(merged),
            file_size_in_bytes=len(content),
            referenced_data_file=live_file.path,
            # PyIceberg recognizes a file-scoped delete file only by equal path bounds.
            lower_bounds={FILE_PATH_FIELD_ID: live_file.path.encode()},
            upper_bounds={FILE_PATH_FIELD_ID: live_file.path.encode()},
            **fields,
        )
        file.spec_id = live_file.file.spec_id
        return file

    added = map_concurrently(write_file, list(enumerate(replaced)), config.location)
    uncommitted_files.sync_outputs(config.location)
    return added, [file for files in replaced.values() for file in files]


def _encode_vector(path: str, positions: pa.Array) -> tuple[bytes, dict[str, object]]:
    """Returns a delete file's content, and the manifest fields that depend on its format."""
    content, blob_length = deletion_vectors.encode_puffin_file(path, positions)
    return content, {
        "file_format": FileFormat.PUFFIN,
        "content_offset": deletion_vectors.BLOB_OFFSET,
        "content_size_in_bytes": blob_length,
    }


def _encode_parquet(path: str, positions: pa.Array) -> tuple[bytes, dict[str, object]]:
    indexes = repeat_constant(0, len(positions)).cast(pa.int8())
    paths = pa.DictionaryArray.from_arrays(indexes, repeat_constant(path, 1))
    pq.write_table(
        pa.Table.from_arrays([paths, positions], schema=_DELETE_SCHEMA),
        output := pa.BufferOutputStream(),
        compression="zstd",
        use_dictionary=["file_path"],
        store_schema=False,
    )
    return bytes(output.getvalue()), {"file_format": FileFormat.PARQUET}
