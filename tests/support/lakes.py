"""Opens a test's lake again, on whichever catalog its fixture chose."""

from orca_core import Lake


def reopen_lake(lake, **options):
    """Returns a lake with the home and catalog of `lake`. `options` are arguments of `Lake`."""
    catalog = None if lake.has_embedded_catalog else lake.production_catalog
    return Lake(lake.home, catalog=catalog, **options)
