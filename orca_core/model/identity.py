"""The identity of runs, steps and attempts."""

import hashlib
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from orca_core.errors import InvalidOption
from orca_core.model.summary import CommitSummary

_UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")
_MAX_PIPELINE_LENGTH = 200
"""The name is part of an index, whose row size Postgres limits."""


def compute_digest(*parts: str) -> str:
    """Returns a short id for strings that may be too long for an index."""
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()


def compute_step_id(token: str, step: str, partition: str, subset: str) -> str:
    return compute_digest(token, step, partition, *filter(None, [subset]))


def validate_names(pipeline: str, *names: object) -> None:
    for name in (pipeline, *names):
        if not isinstance(name, str) or _UNSTORABLE_CHARACTER.search(name):
            raise InvalidOption(f"Names, keys and code must be valid text with no NUL: {name!r}.")
    if len(pipeline) > _MAX_PIPELINE_LENGTH:
        raise InvalidOption(
            f'pipeline must have at most {_MAX_PIPELINE_LENGTH} characters, got "{pipeline}".'
        )


@dataclass(frozen=True)
class RunId:
    number: int
    token: str


@dataclass(frozen=True)
class StepDefinition:
    """What an attempt states about its step when it starts."""

    pipeline: str
    name: str
    partition: str = ""
    keys: Sequence[str] = ()
    code: str = ""
    reads: Sequence[str] = ()
    writes: Sequence[str] = ()
    replaces: Sequence[str] = ()
    external_id: str = ""
    """The orchestrator's id for the run."""
    elapsed_seconds: float = 0
    """The time since the first attempt started, which an orchestrator may know before Orca."""
    min_attempt: int = 1
    """Accounts for the orchestrator's attempts that failed before they reached Orca."""
    subset: str = ""
    """Distinguishes the steps of one name into which an orchestrator has split a computation."""
    refresh_inputs: bool = False
    """Whether the first attempt with this `external_id` drops the step's pins."""
    full_refresh: bool = False
    """Whether the step ignores its checkpoints and offsets, and replaces what it wrote."""
    attempt_id: str = field(default_factory=lambda: secrets.token_hex(16))

    def __post_init__(self) -> None:
        validate_names(self.pipeline, self.name, self.partition, self.code, *self.keys)


@dataclass(frozen=True, kw_only=True)
class AttemptIdentity:
    """Identifies an attempt, and relates commits to it."""

    pipeline: str
    run: int
    """0 for an in-memory run, to which no commit is related."""
    token: str
    run_group: str
    """Shared by a run and its re-executions."""
    step: str
    step_subset: str
    partition: str
    keys: tuple[str, ...]
    attempt: int
    code: str
    started_at_us: int
    """When the step's first attempt started, on the database's clock."""

    def __str__(self) -> str:
        return f'step "{self.step}" of pipeline "{self.pipeline}"'

    @property
    def is_rerun(self) -> bool:
        return self.attempt > 1 or self.run_group != self.token

    def is_same_run(self, summary: CommitSummary) -> bool:
        """Tokens decide where both exist: they outlast run numbers if the database is restored."""
        if self.token and summary.token:
            return self.run != 0 and summary.token == self.token
        return self.run != 0 and (summary.run, summary.pipeline) == (self.run, self.pipeline)

    def is_same_run_group(self, summary: CommitSummary) -> bool:
        shares_group = bool(self.run and self.run_group) and summary.run_group_id == self.run_group
        return shares_group or self.is_same_run(summary)

    def shares_keys(self, summary: CommitSummary) -> bool:
        return not (self.keys or summary.keys) or not set(self.keys).isdisjoint(summary.keys)

    def is_same_step(self, summary: CommitSummary) -> bool:
        """Whether this step made the commit: in this run, or for its keys in the run group."""
        if summary.step != self.step:
            return False
        if self.is_same_run(summary):
            return summary.partition == self.partition
        return self.is_same_run_group(summary) and self.shares_keys(summary)

    def started_before(self, summary: CommitSummary) -> bool:
        """Whether the commit is from a step of another run that started after this one."""
        is_later = summary.precedence_key > (self.started_at_us, self.run)
        return self.started_at_us > 0 and is_later and not self.is_same_run(summary)
