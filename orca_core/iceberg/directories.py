"""The directories in a table's location for Orca's files that no manifest lists.

Spark's `remove_orphan_files` deletes every unlisted file, except under a name that starts with "_".
"""

TOMBSTONE_DIRECTORY = "_tombstones"
REJECTED_DIRECTORY = "_rejected"
