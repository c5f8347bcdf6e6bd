"""Encodes and decodes deletion vectors: the `deletion-vector-v1` blobs of Puffin files."""

import array
import json
import zlib

import pyarrow as pa
from pyroaring import BitMap64

_PUFFIN_MAGIC = b"PFA1"
_VECTOR_MAGIC = bytes.fromhex("d1d33964")
_ROW_POSITION_FIELD_ID = 2147483645

BLOB_OFFSET = len(_PUFFIN_MAGIC)
"""The offset of the blob in the result of `encode_puffin_file`."""


def decode_blob(blob: bytes) -> pa.Int64Array:
    """Returns the deleted positions. Raises OSError if the blob is corrupt."""
    payload = blob[4:-4]
    if not payload.startswith(_VECTOR_MAGIC) or blob != _frame_payload(payload):
        raise OSError("the deletion vector is corrupt or truncated")
    positions = BitMap64.deserialize(payload[len(_VECTOR_MAGIC) :]).to_array()
    return pa.Array.from_buffers(pa.int64(), len(positions), [None, pa.py_buffer(positions)])


def encode_puffin_file(data_file_path: str, positions: pa.Int64Array) -> tuple[bytes, int]:
    """Returns a Puffin file with one deletion vector, and the length of its blob."""
    values = array.array("Q")
    values.frombytes(positions.buffers()[1].slice(8 * positions.offset, 8 * len(positions)))
    bitmap = BitMap64(values)
    blob = _frame_payload(_VECTOR_MAGIC + bitmap.serialize())
    blob_metadata = {
        "type": "deletion-vector-v1",
        "fields": [_ROW_POSITION_FIELD_ID],
        "snapshot-id": -1,
        "sequence-number": -1,
        "offset": BLOB_OFFSET,
        "length": len(blob),
        "properties": {"referenced-data-file": data_file_path, "cardinality": str(len(bitmap))},
    }
    footer, flags = json.dumps({"blobs": [blob_metadata]}).encode(), bytes(4)
    parts = [blob, _PUFFIN_MAGIC, footer, len(footer).to_bytes(4, "little"), flags]
    return b"".join([_PUFFIN_MAGIC, *parts, _PUFFIN_MAGIC]), len(blob)


def _frame_payload(payload: bytes) -> bytes:
    return len(payload).to_bytes(4, "big") + payload + zlib.crc32(payload).to_bytes(4, "big")
