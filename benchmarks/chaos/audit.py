"""The result of comparing a table, read with plain PyIceberg, with what its jobs must have left."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class AuditResult:
    checked_row_count: int = 0
    optional_row_count: int = 0
    """Rows that unfinished or failed runs wrote. They may be present or absent, but not doubled."""
    violations: dict[str, list] = field(default_factory=lambda: defaultdict(list))

    def add_violations(self, label, values):
        if values := list(values):
            self.violations[label] += values

    def compare_rows(self, actual, required, optional):
        """The Counter `actual` must have each `required` row once, and else only `optional`."""
        self.checked_row_count += actual.total()
        self.optional_row_count += len((actual.keys() & optional) - required)
        self.add_violations("rows lost", required - actual.keys())
        self.add_violations("rows doubled", (row for row, count in actual.items() if count > 1))
        self.add_violations("rows stale", actual.keys() - required - optional)
