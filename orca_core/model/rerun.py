"""The decision table for a write that finds a prior commit."""

from enum import Enum, auto
from typing import Literal, cast, get_args

from orca_core.errors import InvalidOption
from orca_core.model.operation_type import OperationType
from orca_core.validation import suggest_name

type OnRerun = Literal["replace", "append", "skip"]


class RerunDecision(Enum):
    RECOGNISE = auto()
    SUPERSEDE = auto()
    KEEP_BOTH = auto()
    KEEP_PRIOR = auto()
    MISMATCH = auto()


_DECISION_BY_OPTION = {
    "replace": RerunDecision.SUPERSEDE,
    "append": RerunDecision.KEEP_BOTH,
    "skip": RerunDecision.KEEP_PRIOR,
}


def decide_rerun(
    operation_type: OperationType,
    on_rerun: OnRerun | None,
    *,
    has_same_rows: bool,
    contains_prior_rows: bool,
    is_acknowledged: bool,
) -> RerunDecision:
    if has_same_rows:
        return RerunDecision.RECOGNISE
    if operation_type is not OperationType.APPEND:
        return RerunDecision.SUPERSEDE
    if on_rerun:
        return _DECISION_BY_OPTION[on_rerun]
    if contains_prior_rows or not is_acknowledged:
        return RerunDecision.SUPERSEDE
    return RerunDecision.MISMATCH


def parse_on_rerun(value: object) -> OnRerun | None:
    choices = get_args(OnRerun.__value__)
    if value is None:
        return None
    if (name := str(value).strip().lower()) not in choices:
        raise InvalidOption(
            f'on_rerun must be "replace", "append" or "skip", got {value!r}.'
            f"{suggest_name(name, choices)}"
        )
    return cast(OnRerun, name)
