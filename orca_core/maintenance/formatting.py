"""Formats maintenance reports for the command line and for an orchestrator's UI."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orca_core.maintenance.options import MaintenanceReport

_MAX_LISTED_NAMES = 5


def format_names(names: Sequence[object]) -> str:
    listed = ", ".join(map(str, names[:_MAX_LISTED_NAMES]))
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def format_report_cells(report: MaintenanceReport) -> dict[str, str]:
    """Returns the report's row in a summary table, by column heading."""
    compaction = f"{report.compacted.count:,} files into {report.compacted_into:,}"
    return {
        "Table": report.dataset,
        "Snapshots expired": f"{report.snapshots_expired:,}",
        "Kept": f"{report.snapshots_kept:,}",
        "Compacted": compaction if report.compacted.count else "nothing",
        "Expired files": str(report.expired_files),
        "Orphans": str(report.orphans),
    }
