"""Names a data file's Iceberg partition for people."""

from pyiceberg.manifest import DataFile
from pyiceberg.partitioning import PartitionField

from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import PartitionTerm


def format_partition_field(field: PartitionField, config: TableConfig) -> str:
    """Returns the form that `partition_spec=` accepts, such as `day(ts)` or `bucket(16, id)`."""
    return format_term(PartitionTerm.from_field(field), config)


def format_term(term: PartitionTerm, config: TableConfig) -> str:
    column = ".".join(config.paths.get(term.field_id, [f"dropped column {term.field_id}"]))
    if term.is_identity:
        return column
    name, _, width = str(term.transform).removesuffix("]").partition("[")
    return f"{name}({width}, {column})" if width else f"{name}({column})"


def format_partition(file: DataFile, config: TableConfig) -> str:
    """Returns "" for a file of an unpartitioned table."""
    parts = []
    for index, field in enumerate(config.specs[file.spec_id].fields):
        if str(field.transform) == "void":
            continue
        value = file.partition[index]
        if value is not None and field.source_id in config.paths:
            value = field.transform.to_human_string(config.schema.find_type(field.source_id), value)
        parts.append(
            f"{format_partition_field(field, config)}={'NULL' if value is None else value}"
        )
    return ", ".join(parts)
