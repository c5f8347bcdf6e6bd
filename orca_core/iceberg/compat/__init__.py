"""Code that depends on private names of PyIceberg."""

from orca_core.iceberg.compat.deferred_imports import import_pyiceberg

import_pyiceberg()

from orca_core.iceberg.compat.format_v3 import enable_format_version_3  # noqa: E402

enable_format_version_3()
