"""Empty tables that stand in for staged ones, in catalogs that refuse `stage-create`.

The catalog chooses a table's location and vends its credentials, so the table must exist before its
first file is written. Steps treat it as missing until its first commit.
"""

import re
from http import HTTPStatus

from pyiceberg.table import Table

from orca_core.iceberg.response_status import get_status

PENDING_PROPERTY = "orca.creation-pending"
_STAGING_ERROR = re.compile(r"stage.?creat", re.IGNORECASE)


def is_pending_table(table: Table) -> bool:
    return PENDING_PROPERTY in table.properties and not table.metadata.snapshots


def is_staging_unsupported(error: Exception) -> bool:
    """S3 Tables and Glue answer 400. The specification has 406 for an unsupported operation."""
    status = get_status(error)
    return status in (HTTPStatus.NOT_ACCEPTABLE, HTTPStatus.NOT_IMPLEMENTED) or (
        status == HTTPStatus.BAD_REQUEST and bool(_STAGING_ERROR.search(str(error)))
    )
