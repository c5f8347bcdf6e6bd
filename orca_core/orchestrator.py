"""The interface between the core and an orchestrator."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

from orca_core.model.commits import Outcome
from orca_core.model.identity import StepDefinition
from orca_core.model.partitions import Partitions, format_partition_keys
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID
from orca_core.redaction import redact_secrets
from orca_core.validation import suggest_name

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from orca_core.ctx import Ctx

__all__ = [
    "EMPTY_SNAPSHOT_ID",
    "LocationRegistry",
    "OrchestratorHooks",
    "Outcome",
    "StepDefinition",
    "format_partition_keys",
    "redact_secrets",
    "suggest_name",
]


class LocationRegistry(Protocol):
    """A key-value store that every host of a deployment shares."""

    def get_locations(self, names: Sequence[str]) -> Mapping[str, str]:
        """Returns the values of those of `names` that have one."""

    def set_locations(self, locations: Mapping[str, str]) -> None: ...


class OrchestratorHooks:
    """The behaviour without an orchestrator. An orchestrator gives each attempt a subclass."""

    requires_declarations = True
    """Whether the step may use only the datasets that it declared."""

    def get_runtime(self) -> Executor | None:
        """Returns the executor behind `ctx.runtime`."""
        return None

    def resolve_partitions(
        self, dataset: str, columns: Sequence[str], keys: Sequence[str]
    ) -> Partitions:
        """Returns the meaning of the step's `keys` for `columns` of a dataset."""
        return Partitions.from_keys(columns, keys)

    def get_write_options(self, dataset: str) -> Mapping[str, Any]:
        """Returns the defaults for the options that a write call omits."""
        return {}

    def get_column_docs(self, dataset: str) -> Mapping[str, str]:
        """Returns the descriptions, by column name, that a write of rows stores as docs."""
        return {}

    def get_upsert_options(self, dataset: str) -> Mapping[str, Any]:
        """Returns the defaults for the options that only an upsert has."""
        return {}

    def get_validator(self, datasets: Sequence[str]) -> Callable[[Ctx], None] | None:
        """Returns the pre-commit checks of a transaction's tables, if they have any.

        The function gets a read-only `Ctx` that sees the staged rows, and raises `CheckFailed`.
        """
        return None

    def resolve_on_rerun(self, dataset: str, write_option: object = None) -> object:
        """Returns the effective `on_rerun` for a dataset, given that of a write call, if any."""
        return write_option

    def get_table_owner(self, dataset: str) -> str:
        """Returns the name of the step's asset that is stored in a dataset, if there is one."""
        return ""

    def validate_replacing_append(self, dataset: str) -> None:
        """Called before `append` or `append_files` replaces rows, as the step declared."""

    def on_commit(self, ctx: Ctx, dataset: str, outcome: Outcome) -> None:
        """Called with the outcome of each write."""

    def translate_errors(self) -> AbstractContextManager[None]:
        """Surrounds each read and write, to raise errors in the orchestrator's form."""
        return nullcontext()

    def get_cancellation_reason(self) -> str | None:
        """Returns why the attempt may no longer commit, if the orchestrator has stopped it."""
        return None

    def has_run_ended(self, external_id: str) -> bool:
        """Returns whether another of the orchestrator's runs is known to have ended."""
        return False

    def log_message(self, message: str) -> None:
        print(message)

    def log_commit(self, message: str) -> None:
        """Called with the line for an ordinary commit, which the attempt's log file also gets."""

    def format_declaration_hint(self, dataset: str, parameter: str) -> str:
        """Returns the sentence that says how to add a dataset to `reads` or `writes`."""
        return f'Add "{dataset}" to its {parameter}=.'

    def format_refresh_hint(self) -> str:
        """Returns the sentence that says how to read current data instead of a pin."""
        return "To read current data, start a fresh run."


class SilentHooks(OrchestratorHooks):
    """Logs to the attempt's file only."""

    def log_message(self, message: str) -> None:
        pass
