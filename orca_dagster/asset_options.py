"""The options in an asset's or an output's metadata."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dagster as dg
from pydantic import BaseModel

from orca_core.errors import InvalidOption
from orca_core.orchestrator import suggest_name
from orca_dagster.checkpoints import CHECKPOINT_KEY, decode_checkpoint

WRITE_MODES = ("overwrite", "overwrite_dynamic", "append", "upsert")
ON_RERUN_CHOICES = ("replace", "append", "skip")
COLUMN_SCHEMA_KEY = "dagster/column_schema"
_MAX_SAMPLE_ROWS = 100
_TABLE_OPTIONS = (
    "schema_update_mode",
    "partition_spec_update_mode",
    "table_properties",
    "partition_spec",
    "sort_order",
)
_UPSERT_OPTIONS = (
    "join_cols",
    "sequence_by",
    "delete_when",
    "when_matched_update_all",
    "when_not_matched_insert_all",
)
_DEFINITION_OPTIONS = ("partition_expr", "column_timezone", "pre_commit_checks")
"""Options that are needed before the output exists."""
_OPTIONS = (
    "write_mode",
    "upsert_options",
    "on_rerun",
    CHECKPOINT_KEY,
    *_DEFINITION_OPTIONS,
    *_TABLE_OPTIONS,
)
_READ_OPTIONS = ("columns", "incremental", "where")
_MISTAKEN_NAMES = {
    "mode": "write_mode",
    "partition_by": "partition_expr",
    "orca/on_rerun": "on_rerun",
    "join_cols": "upsert_options",
    "sequence_by": "upsert_options",
    "delete_when": "upsert_options",
}
"""What other libraries, the run tag and the write functions call these options."""


@dataclass(frozen=True, kw_only=True)
class AssetOptions:
    """The validated write options of an asset or an op's output."""

    owner: str
    """Names the asset or the output in messages."""
    write_mode: str
    has_explicit_write_mode: bool
    on_rerun: str | None
    table_options: Mapping[str, Any]
    upsert_options: Mapping[str, Any]
    checkpoint: object
    columns: Mapping[str, dg.TableColumn]
    """The columns that the user has described, by name."""
    sample_row_count: int

    @classmethod
    def from_output(cls, output: dg.OutputContext) -> Self:
        if output.has_asset_key:
            owner = f"Asset {output.asset_key.to_user_string()}"
        else:
            owner = f'Output "{output.name}" of {output.step_key}'
        options = cls.from_metadata(owner, output.definition_metadata, output.output_metadata)
        if options.upsert_options and not options.has_explicit_write_mode:
            raise InvalidOption(
                f'{owner} has upsert_options, but its write_mode defaults to "overwrite". Nothing '
                'was written. Set write_mode="upsert", or remove upsert_options.'
            )
        return options

    @classmethod
    def from_metadata(
        cls, owner: str, definition: Mapping[str, Any], output: Mapping[str, Any] | None = None
    ) -> Self:
        """`output`, the metadata that was given at run time, overrides `definition`."""
        output = output or {}
        layers, merged = (definition, output), {**definition, **output}
        write_mode = on_rerun = None
        for metadata in layers:
            _validate_option_names(owner, metadata, _OPTIONS, _MISTAKEN_NAMES)
            write_mode = parse_choice(owner, metadata, "write_mode", WRITE_MODES) or write_mode
            on_rerun = parse_choice(owner, metadata, "on_rerun", ON_RERUN_CHOICES) or on_rerun
        _validate_option_layers(owner, definition, output)
        table_options = {
            name: value.lower() if name.endswith("_mode") and isinstance(value, str) else value
            for name in _TABLE_OPTIONS
            if (value := get_option(merged, name)) is not None
        }
        schemas = (get_option(metadata, COLUMN_SCHEMA_KEY) for metadata in layers)
        return cls(
            owner=owner,
            write_mode=write_mode or "overwrite",
            has_explicit_write_mode=write_mode is not None,
            on_rerun=on_rerun,
            table_options=table_options,
            upsert_options=_merge_upsert_options(owner, layers),
            checkpoint=decode_checkpoint(output),
            columns=_merge_columns(schemas),
            sample_row_count=_parse_sample_row_count(owner, definition),
        )

    @property
    def column_docs(self) -> dict[str, str]:
        columns = self.columns.items()
        return {name: column.description for name, column in columns if column.description}

    @property
    def is_overwrite(self) -> bool:
        return self.write_mode.startswith("overwrite")


def parse_read_options(input_name: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `tables.scan` that an input's metadata sets."""
    names = (*_READ_OPTIONS, "partition_expr", "column_timezone")
    _validate_option_names(f'Input "{input_name}"', metadata, names, {})
    values = {name: get_option(metadata, name) for name in _READ_OPTIONS}
    return {
        name: value
        for name, value in values.items()
        if value is not None and (name, value) != ("incremental", False)
    }


def has_table_options(metadata: Mapping[str, Any]) -> bool:
    """Whether an op's output asks for a table, and doesn't just pass a value on."""
    has_name = any(isinstance(get_option(metadata, name), str) for name in ("table", "schema"))
    return has_name or not metadata.keys().isdisjoint(_OPTIONS)


def get_option(metadata: Mapping[str, Any], name: str) -> Any:
    """Returns an option's plain value, also where Dagster or dagster-iceberg has wrapped it."""
    value = metadata.get(name)
    value = getattr(value, "value", value)
    return value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value


def get_unvalidated_write_mode(metadata: Mapping[str, Any]) -> str:
    """For metadata that may be intended for another IO manager."""
    return str(get_option(metadata, "write_mode") or "overwrite").lower()


def parse_choice(
    owner: str, metadata: Mapping[str, Any], name: str, choices: Sequence[str]
) -> str | None:
    if (value := get_option(metadata, name)) is None:
        return None
    if (choice := str(value).lower()) not in choices:
        raise InvalidOption(
            f'{owner} has {name}="{value}", which must be one of {", ".join(choices)}.'
            f"{suggest_name(choice, choices)}"
        )
    return choice


def find_similar_name(name: str, known_names: Iterable[str]) -> str | None:
    """Returns the known name that `name` is probably a misspelling of."""
    names_by_letters = {_get_letters(known_name): known_name for known_name in known_names}
    matches = difflib.get_close_matches(_get_letters(name), names_by_letters, n=1, cutoff=0.88)
    return names_by_letters[matches[0]] if matches else None


def _get_letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _merge_upsert_options(owner: str, layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for metadata in layers:
        options = get_option(metadata, "upsert_options") or {}
        if not isinstance(options, Mapping):
            raise InvalidOption(
                f"{owner} has upsert_options={options!r}, which must be a dict such as "
                '{"join_cols": ["id"]}.'
            )
        for name in options.keys() - set(_UPSERT_OPTIONS):
            raise InvalidOption(
                f'{owner} has "{name}" in its upsert_options, which take '
                f"{', '.join(_UPSERT_OPTIONS)}.{suggest_name(name, _UPSERT_OPTIONS)}"
            )
        merged |= options
    return merged


def _merge_columns(schemas: Iterable[object]) -> dict[str, dg.TableColumn]:
    """A later schema's column replaces an earlier one's, unless only that has a description."""
    columns: dict[str, dg.TableColumn] = {}
    for schema in schemas:
        for column in schema.columns if isinstance(schema, dg.TableSchema) else ():
            if column.description or column.name not in columns:
                columns[column.name] = column
    return columns


def _parse_sample_row_count(owner: str, definition: Mapping[str, Any]) -> int:
    row_count = get_option(definition, "sample_rows") or 0
    if type(row_count) is not int or not 0 <= row_count <= _MAX_SAMPLE_ROWS:
        raise InvalidOption(
            f"{owner} has sample_rows={row_count!r}, which must be an integer from 0 to "
            f"{_MAX_SAMPLE_ROWS}."
        )
    return row_count


def _validate_option_layers(
    owner: str, definition: Mapping[str, Any], output: Mapping[str, Any]
) -> None:
    if CHECKPOINT_KEY in definition:
        raise InvalidOption(
            f'{owner} has "{CHECKPOINT_KEY}" in its definition. Set it in the metadata of the '
            "Output or MaterializeResult."
        )
    for name in _DEFINITION_OPTIONS:
        if name in output and get_option(output, name) != get_option(definition, name):
            raise InvalidOption(
                f'{owner} sets "{name}" at run time. Set it in the metadata of its definition.'
            )


def _validate_option_names(
    owner: str,
    metadata: Mapping[str, Any],
    option_names: Sequence[str],
    mistaken_names: Mapping[str, str],
) -> None:
    """Metadata is free-form, so only a name that resembles an unset option is rejected."""
    for name in metadata.keys() - set(option_names):
        if name == "mode" and not suggest_name(str(get_option(metadata, name)), WRITE_MODES):
            continue
        option_name = find_similar_name(name, option_names) or mistaken_names.get(name)
        if option_name and option_name not in metadata:
            raise InvalidOption(
                f'{owner} has "{name}" in its metadata, which is not an option. Did you mean '
                f'"{option_name}"? If not, rename it or set "{option_name}" too.'
            )
