"""Record batches in a temporary file, for writes that exceed the memory limit."""

import tempfile
from contextlib import ExitStack
from functools import cached_property
from typing import IO

import pyarrow as pa

from orca_core.iceberg.file_io import translate_storage_errors

type Extent = tuple[int, int]
"""A byte offset and a length."""


class SpillFile:
    """The file is created on the first write, and deleted when `exit_stack` closes."""

    def __init__(self, schema: pa.Schema, exit_stack: ExitStack) -> None:
        self._schema = schema
        self._exit_stack = exit_stack

    @cached_property
    def _file(self) -> IO[bytes]:
        return self._exit_stack.enter_context(tempfile.TemporaryFile(prefix="orca-"))

    def write_batch(self, batch: pa.RecordBatch) -> Extent:
        """Appends `batch`. All writes must precede the first read."""
        with translate_storage_errors(tempfile.gettempdir()):
            return self._file.tell(), self._file.write(batch.serialize())

    def read_batch(self, extent: Extent) -> pa.RecordBatch:
        offset, length = extent
        with translate_storage_errors(tempfile.gettempdir()):
            self._file.seek(offset)
            return pa.ipc.read_record_batch(self._file.read(length), self._schema)
