"""Iceberg files and commits. Nothing here knows of steps or of the state database."""

import orca_core.iceberg.compat  # noqa: F401 (it must be the first to import PyIceberg)
