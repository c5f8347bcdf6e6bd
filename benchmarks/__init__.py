"""Measurements of speed, memory and endurance. See docs/reference/performance.md."""

# It loads sqlite3, which on some Python builds must come before PyArrow.
import orca_core  # noqa: F401
