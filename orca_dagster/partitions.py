"""Translates Dagster's partition keys to values of a table's columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dagster as dg

from orca_core import Partitions, Window
from orca_core.errors import InvalidPartition
from orca_dagster._compat.definitions import get_dimensions, iter_time_windows, map_time_keys
from orca_dagster.asset_options import get_option


@dataclass(frozen=True)
class PartitionKeys:
    """A subset of the keys of a partitions definition."""

    definition: dg.PartitionsDefinition
    keys: Sequence[str]
    instance: dg.DagsterInstance | None = None

    @classmethod
    def from_run(
        cls,
        owner: str,
        definition: dg.PartitionsDefinition,
        run_definition: dg.PartitionsDefinition | None,
        keys: Sequence[str],
        instance: dg.DagsterInstance,
    ) -> Self:
        """The partitions of an asset that a job's `keys` select: the same, or those in its time."""
        if definition == run_definition:
            return cls(definition, keys, instance)
        if isinstance(definition, dg.TimeWindowPartitionsDefinition) and isinstance(
            run_definition, dg.TimeWindowPartitionsDefinition
        ):
            return cls(definition, map_time_keys(keys, run_definition, definition), instance)
        known_keys = set(definition.get_partition_keys(dynamic_partitions_store=instance))
        for key in set(keys) - known_keys:
            raise InvalidPartition(
                f"{owner} has no partition \"{key}\", which is the run's. Give the job the asset's "
                "partitions_def, or read the table through the resource."
            )
        return cls(definition, keys, instance)

    def resolve_partition_expr(self, owner: str, metadata: Mapping[str, Any]) -> Partitions:
        """Maps the keys to the columns that `partition_expr` names."""
        expr, names = get_option(metadata, "partition_expr"), list(self._dimensions)
        if len(names) == 1 and isinstance(expr, str):
            return self.resolve_columns(owner, [expr], metadata)
        if len(names) > 1 and isinstance(expr, Mapping) and expr.keys() >= set(names):
            return self.resolve_columns(owner, [expr[name] for name in names], metadata)
        example = dict.fromkeys(names, "<column>") if len(names) > 1 else "<column>"
        actual = "no partition_expr" if expr is None else f"partition_expr={expr!r}"
        raise InvalidPartition(
            f"{owner} is partitioned, and has {actual}. Name the column that holds the keys, with "
            f"metadata={ {'partition_expr': example}!r}."
        )

    def resolve_columns(
        self, owner: str, columns: Sequence[str], metadata: Mapping[str, Any]
    ) -> Partitions:
        """`columns` has one column per dimension, in the order in which they appear in a key."""
        dimensions = list(self._dimensions.values())
        if len(columns) != len(dimensions):
            raise InvalidPartition(
                f"{owner} has {len(dimensions)} partition dimensions and {len(columns)} partition "
                "columns. Give one column for each dimension, in the order of their names."
            )
        parts = {str(key): key.split("|") if len(columns) > 1 else [str(key)] for key in self.keys}
        parsed_dimensions = [
            _parse_keys(dimension, {values[position] for values in parts.values()})
            for position, dimension in enumerate(dimensions)
        ]
        keys = {
            key: tuple(
                parsed_keys[part]
                for parsed_keys, part in zip(parsed_dimensions, values, strict=True)
            )
            for key, values in parts.items()
        }

        def list_keys(column: str) -> Iterable[str]:
            dimension = dimensions[columns.index(column)]
            return dimension.get_partition_keys(dynamic_partitions_store=self.instance)

        return Partitions(tuple(columns), keys, get_option(metadata, "column_timezone"), list_keys)

    @property
    def _dimensions(self) -> dict[str, dg.PartitionsDefinition]:
        if isinstance(self.definition, dg.MultiPartitionsDefinition):
            return get_dimensions(self.definition)
        return {"": self.definition}


def validate_no_partition_expr(owner: str, metadata: Mapping[str, Any]) -> None:
    """For an output with no partitions, where one partition's rows would replace the table."""
    if (expr := get_option(metadata, "partition_expr")) is not None:
        raise InvalidPartition(
            f"{owner} has partition_expr={expr!r}, but no partitions_def. Nothing was written. Set "
            'partitions_def, or replace partition_expr with partition_spec=["<column>"] and, to '
            'replace only the partitions that the rows are in, write_mode="overwrite_dynamic".'
        )


def _parse_keys(definition: dg.PartitionsDefinition, keys: set[str]) -> Mapping[str, str | Window]:
    if not isinstance(definition, dg.TimeWindowPartitionsDefinition):
        return {key: key for key in keys}
    windows = iter_time_windows(definition, keys)
    return {key: Window(key, start, end, definition.fmt) for key, start, end in windows}
