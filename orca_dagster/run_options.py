"""The options in a run's tags."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from orca_core.errors import InvalidOption
from orca_dagster._compat.step_context import StepView
from orca_dagster.asset_options import ON_RERUN_CHOICES, find_similar_name, parse_choice
from orca_dagster.run_identity import RunIdentity

ON_RERUN_TAG = "orca/on_rerun"
REFRESH_INPUTS_TAG = "orca/refresh_inputs"
FULL_REFRESH_TAG = "orca/full_refresh"
_BOOLEANS = ("true", "false")
_CHOICES = {
    ON_RERUN_TAG: ON_RERUN_CHOICES,
    REFRESH_INPUTS_TAG: _BOOLEANS,
    FULL_REFRESH_TAG: _BOOLEANS,
}
_SINGLE_RUN_TAGS = (ON_RERUN_TAG, FULL_REFRESH_TAG)
"""They can remove rows, and Dagster copies a run's tags to its re-executions."""


@dataclass(frozen=True)
class RunOptions:
    on_rerun: str | None
    refresh_inputs: bool
    full_refresh: bool

    @classmethod
    def from_step(cls, step: StepView) -> Self:
        """Ignores, with a warning, the tags that were set for an earlier run."""
        tags = dict(step.run.tags)
        for tag in _find_inherited_tags(step):
            step.log.warning(
                f"The tag {tag}={tags.pop(tag)} is ignored, because this run has inherited it from "
                "the run that it re-executes. To apply it again, set it on a new run, or on a "
                "re-execution of a run that doesn't have it."
            )
        return cls.from_tags(tags)

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> Self:
        for tag in tags.keys() - _CHOICES.keys():
            if (similar_tag := find_similar_name(tag, _CHOICES)) and similar_tag not in tags:
                raise InvalidOption(
                    f'The run has the unknown tag "{tag}". Did you mean "{similar_tag}"?'
                )
        values = {
            tag: parse_choice("The run", tags, tag, choices) for tag, choices in _CHOICES.items()
        }
        return cls(
            values[ON_RERUN_TAG],
            values[REFRESH_INPUTS_TAG] == "true",
            values[FULL_REFRESH_TAG] == "true",
        )


def _find_inherited_tags(step: StepView) -> list[str]:
    """The tags that every run of this Orca run has in common with the run before it."""
    tags, job_tags = step.run.tags, step.job.run_tags
    names = [tag for tag in _SINGLE_RUN_TAGS if tags.get(tag) not in (None, job_tags.get(tag))]
    if not (names and step.run.parent_run_id):
        return []
    run_ids = RunIdentity.from_run(step.instance, step.run).run_ids
    runs = [step.instance.get_run_by_id(run_id) for run_id in run_ids]
    if not (runs[0] and runs[0].parent_run_id):
        return []
    runs.append(step.instance.get_run_by_id(runs[0].parent_run_id))
    return [tag for tag in names if all(run and run.tags.get(tag) == tags[tag] for run in runs)]
