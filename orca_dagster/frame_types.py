"""Converts a scan to the frame type that an input's annotation asks for."""

import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from orca_core.errors import InvalidOption
from orca_core.scan import Scan

# By name, so that a library is imported only when it is used.
_NAMES_BY_CLASS = {
    "pyarrow.Table": "arrow",
    "pyarrow.RecordBatchReader": "arrow_stream",
    "pandas.DataFrame": "pandas",
    "polars.DataFrame": "polars",
    "polars.LazyFrame": "polars_lazy",
    "duckdb.DuckDBPyRelation": "duckdb",
    "daft.DataFrame": "daft",
    "pyspark.DataFrame": "spark",
    "pyiceberg.DataScan": "iceberg_scan",
    "orca_core.Scan": "scan",
}
_CONVERTERS: dict[str, Callable[[Scan], Any]] = {
    "arrow": lambda scan: scan.to_arrow(),
    "arrow_stream": lambda scan: scan.to_batches(),
    "pandas": lambda scan: scan.to_pandas(),
    "polars": lambda scan: scan.to_polars(),
    "polars_lazy": lambda scan: scan.to_lazy_polars(),
    "duckdb": lambda scan: scan.to_duckdb(),
    "daft": lambda scan: scan.to_daft(),
    "spark": lambda scan: scan.to_spark(),
    "iceberg_scan": lambda scan: scan.to_iceberg(),
    "scan": lambda scan: scan,
}


@dataclass(frozen=True)
class FrameType:
    name: str
    subclass: type | None = None
    is_keyed: bool = False
    """Whether the input is a dict from partition key to frame."""

    @property
    def is_stream(self) -> bool:
        """Whether a value is a stream or a query, which can't be pickled."""
        return self.name in ("arrow_stream", "duckdb", "daft", "spark")

    @classmethod
    def from_class(cls, frame_class: Any) -> Self | None:
        for base_class in getattr(frame_class, "__mro__", ()):
            package = base_class.__module__.partition(".")[0].lstrip("_")
            if name := _NAMES_BY_CLASS.get(f"{package}.{base_class.__name__}"):
                return cls(name, None if base_class is frame_class else frame_class)
        return None

    @classmethod
    def from_annotations(cls, annotations: Iterable[Any], default_name: str) -> Self | None:
        """Returns the first frame type among `annotations` and their union members."""
        for annotation in annotations:
            origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
            if annotation is Any:
                frame_type: Self | None = cls(default_name)
            elif origin is types.UnionType:
                frame_type = cls.from_annotations(arguments, default_name)
            elif (origin or annotation) in (dict, Mapping):
                value_type = cls.from_annotations(arguments[1:] or [Any], default_name)
                frame_type = value_type and replace(value_type, is_keyed=True)
            else:
                frame_type = cls.from_class(origin or annotation)
            if frame_type:
                return frame_type
        return None

    def convert_scan(self, scan: Scan) -> Any:
        frame = _CONVERTERS[self.name](scan)
        if self.subclass is None:
            return frame
        try:
            if self.name == "polars_lazy":
                # LazyFrame's constructor would collect the rows.
                frame.__class__ = self.subclass
                return frame
            return self.subclass(frame)
        except TypeError as error:
            raise InvalidOption(
                f"An input can't be loaded as {self.subclass.__name__}, which must accept a "
                f"{type(frame).__name__} as its only argument: {error}. Annotate the base class."
            ) from error


def resolve_frame_type(input_name: str, annotations: list[Any], default_name: str) -> FrameType:
    if frame_type := FrameType.from_annotations(annotations or [Any], default_name):
        return frame_type
    raise InvalidOption(
        f'Input "{input_name}" is a table, and can\'t be loaded as {annotations[0]}. Annotate it '
        f"as one of {', '.join(_NAMES_BY_CLASS)}."
    )
