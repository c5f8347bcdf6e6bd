"""A commit that changes a checkpoint and no rows."""

from collections.abc import Sequence

from orca_core.commit.checkpoints import get_value_names
from orca_core.commit.operations.append import Append
from orca_core.model.checkpoint import encode_checkpoint


def plan_checkpoint_write(
    keys: Sequence[str], value: object
) -> tuple[Append, dict[str, str | None]]:
    """Returns the operation and the checkpoint entries that set `value`, or clear it for None."""
    text = None if value is None else encode_checkpoint(value)
    return Append.create_empty("append"), dict.fromkeys(get_value_names(keys), text)
