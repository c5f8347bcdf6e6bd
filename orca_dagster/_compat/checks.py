"""The results of blocking asset checks, by partition."""

from collections.abc import Iterator
from typing import Any

import dagster as dg
from dagster._core.definitions.assets.graph.asset_graph import AssetGraph
from dagster._core.event_api import PartitionKeyFilter
from dagster._core.execution.stats import StepEventStatus
from dagster._core.storage.asset_check_execution_record import (
    AssetCheckExecutionRecord,
    AssetCheckExecutionRecordStatus,
)

type AssetPartition = tuple[dg.AssetKey, str | None]

REJECTED_KEY = "orca/rejected"
"""In the metadata of an evaluation whose rows were never committed."""
_PAGE_SIZE = 20


class BlockingChecks:
    """Finds the checks that block a materialization. It caches results, so use it for one tick."""

    def __init__(self, graph: AssetGraph, instance: dg.DagsterInstance) -> None:
        self._graph, self._instance = graph, instance
        self._checks: dict[dg.AssetKey, list[dg.AssetCheckKey]] = {}
        for check in sorted(graph.asset_check_keys):
            if graph.get(check).blocking and graph.has(check.asset_key):
                self._checks.setdefault(check.asset_key, []).append(check)
        checked_assets = dg.AssetSelection.assets(*self._checks)
        self._gated_keys = {*self._checks, *checked_assets.downstream().resolve(graph)}
        self._reasons: dict[AssetPartition, str | None] = {}

    def find_upstream_blocker(self, keys: list[dg.AssetKey], partition: str | None) -> str | None:
        """Returns why `keys` must wait, if a blocking check of an ancestor hasn't passed."""
        pending: list[AssetPartition] = [(key, partition) for key in keys]
        visited = set(pending)
        while pending:
            for parent in self._iter_parents(*pending.pop()):
                if parent in visited:
                    continue
                if parent not in self._reasons:
                    self._reasons[parent] = self._find_blocker(*parent)
                if reason := self._reasons[parent]:
                    return reason
                visited.add(parent)
                pending.append(parent)
        return None

    def _iter_parents(self, key: dg.AssetKey, partition: str | None) -> Iterator[AssetPartition]:
        for parent in sorted(self._graph.get(key).parent_keys & self._gated_keys):
            if self._graph.get(parent).partitions_def is None:
                yield parent, None
                continue
            with dg.partition_loading_context(dynamic_partitions_store=self._instance):
                result = self._graph.get_parent_partition_keys_for_child(partition, parent, key)
                partition_keys = sorted(result.partitions_subset.get_partition_keys())
            yield from ((parent, partition_key) for partition_key in partition_keys)

    def _find_blocker(self, key: dg.AssetKey, partition: str | None) -> str | None:
        for check in self._checks.get(key, ()):
            if status := self._get_blocking_status(check, partition):
                suffix = f" for partition {partition}" if partition else ""
                return f"the blocking check {check.to_user_string()} {status}{suffix}"
        return None

    def _get_blocking_status(self, check: dg.AssetCheckKey, partition: str | None) -> str | None:
        is_inline = check.asset_key in self._graph.assets_def_for_key(check).keys
        for record in self._iter_executions(check, partition, is_inline):
            if record.status != AssetCheckExecutionRecordStatus.PLANNED:
                evaluation: Any = record.evaluation
                if REJECTED_KEY in evaluation.metadata:
                    # The table is as it was, so the evaluation before this one describes it.
                    continue
                is_error = evaluation.severity == dg.AssetCheckSeverity.ERROR
                return "has failed" if is_error and not evaluation.passed else None
            run = self._instance.get_run_by_id(record.run_id)
            if run and not run.is_finished:
                return "has yet to finish"
            if not is_inline and record.event and record.event.step_key:
                stats = self._instance.get_run_step_stats(record.run_id, [record.event.step_key])
                if stats and stats[0].status == StepEventStatus.FAILURE:
                    return "has raised an error"
        return None

    def _iter_executions(
        self, check: dg.AssetCheckKey, partition: str | None, is_inline: bool
    ) -> Iterator[AssetCheckExecutionRecord]:
        """Yields the executions that apply to `partition`, newest first."""
        partition_filter, run_id, cursor = None, None, None
        if partition and self._graph.get(check).partitions_def:
            partition_filter = PartitionKeyFilter(key=partition)
        elif partition and is_inline:
            # The result has no partition, but it describes what its own run materialized.
            records_filter = dg.AssetRecordsFilter(check.asset_key, asset_partitions=[partition])
            if not (records := self._instance.fetch_materializations(records_filter, 1).records):
                return
            run_id = records[0].run_id
        while page := self._instance.event_log_storage.get_asset_check_execution_history(
            check, _PAGE_SIZE, cursor, partition_filter=partition_filter
        ):
            yield from (record for record in page if run_id in (None, record.run_id))
            cursor = page[-1].id
