"""Builds Arrow values from buffers, because `pa.array` and `pa.scalar` import pandas."""

import array
from collections.abc import Sequence

import pyarrow as pa


def to_int64_array(values: Sequence[int]) -> pa.Array:
    buffer = pa.py_buffer(array.array("q", values))
    return pa.Array.from_buffers(pa.int64(), len(values), [None, buffer])


def to_scalar(value: int | str) -> pa.Scalar:
    if isinstance(value, str):
        data = value.encode()
        offsets = pa.py_buffer(array.array("i", [0, len(data)]))
        return pa.Array.from_buffers(pa.string(), 1, [None, offsets, pa.py_buffer(data)])[0]
    values = to_int64_array([value])
    return (values.cast(pa.bool_()) if isinstance(value, bool) else values)[0]


def repeat_constant(value: int | str, count: int) -> pa.Array:
    return pa.repeat(to_scalar(value), count)
