"""A table's commits, from its snapshots and the state database together."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from pyiceberg.manifest import DataFile
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

from orca_core.errors import CannotTell
from orca_core.iceberg.manifests import LiveDataFile, ManifestIndex
from orca_core.iceberg.parquet.writer import REWRITTEN_FILE_SUFFIX
from orca_core.iceberg.restored_files import get_file_id, is_restored_copy
from orca_core.iceberg.snapshot_log import (
    build_table_snapshot,
    find_snapshot,
    get_ancestors,
    get_summary_properties,
    parse_commit,
)
from orca_core.iceberg.table_config import TableConfig
from orca_core.model import visibility
from orca_core.model.commits import CommitRecord, CommitState
from orca_core.model.identity import AttemptIdentity
from orca_core.model.operation_type import OperationType
from orca_core.model.summary import decode_list, get_property_key
from orca_core.model.visibility import CommitStatus
from orca_core.recorder import CommitLog


class CommitHistory:
    """The history of one loaded table. It implements `visibility.Ancestry`."""

    def __init__(
        self,
        table: Table,
        dataset: str,
        commit_log: CommitLog,
        identity: AttemptIdentity | None = None,
    ) -> None:
        self.table = table
        self.dataset = dataset
        self.name = dataset or table.location()
        self.table_uuid = str(table.metadata.table_uuid)
        self.config = TableConfig.from_table(table)
        self.ancestors = get_ancestors(table)
        self.current = ManifestIndex(self.config, next(iter(self.ancestors.values()), None))
        self.commit_log = commit_log
        self.related_commits: dict[int, CommitRecord] = {}
        """The commits and intents that can affect the next write of `identity`, by snapshot."""
        if identity:
            recorded = commit_log.find_related_commits(self.table_uuid, identity)
            self.related_commits = {record.snapshot_id: record for record in recorded}
            self._add_related_summaries(identity)

    def is_ancestor(self, record: CommitRecord) -> bool:
        return record.snapshot_id in self.ancestors

    def find_invalidating_commits(self, record: CommitRecord) -> Sequence[CommitRecord]:
        return self._invalidating_commits.get(record.snapshot_id, ())

    def get_commit_status(self, record: CommitRecord) -> CommitStatus:
        status = visibility.get_invalidation_status(record, self)
        if self.is_ancestor(record) or status is not CommitStatus.APPLIED:
            return status
        if self._is_absent_from_ancestry(record):
            return CommitStatus.NOT_APPLIED
        # Expiry has cut the ancestry, so the files are the only evidence.
        paths = self.get_output_paths(record)
        if paths and all(get_file_id(path) in self._adding_snapshots for path in paths):
            return self._get_status_from_files(record, paths[0])
        if record.invalidated_by is not None:
            return CommitStatus.SUPERSEDED
        if record.operation_type is OperationType.APPEND and paths == ():
            return CommitStatus.NOT_APPLIED
        return CommitStatus.APPLIED if record.state is CommitState.SETTLED else CommitStatus.UNKNOWN

    def may_be_applied(self, record: CommitRecord) -> bool:
        return self.get_commit_status(record) in (CommitStatus.APPLIED, CommitStatus.UNKNOWN)

    def build_unknown_status_error(self, record: CommitRecord) -> CannotTell:
        return CannotTell(
            f"Orca can't determine whether {record} is in {self.name}: the snapshots around it "
            "have been expired, and its files are no longer live. Nothing was written. Look for "
            f'its rows in the table, call lake.settle("{self.dataset}", {record.snapshot_id}, '
            "made=True) or made=False, and run the step again."
        )

    def classify_intents(
        self, records: Collection[CommitRecord]
    ) -> tuple[list[CommitRecord], list[CommitRecord]]:
        """Returns the pending intents that have been committed, and those that never can be."""
        pending = [record for record in records if record.state is CommitState.PENDING]
        aborted = [
            record
            for record in pending
            if self.has_stale_base(record)
            and self._is_absent_from_ancestry(record)
            and find_snapshot(self.table, record.snapshot_id) is None
        ]
        return list(filter(self.is_ancestor, pending)), aborted

    def has_stale_base(self, record: CommitRecord) -> bool:
        """Returns whether the request for a commit would be rejected if it arrived now."""
        metadata = self.table.metadata
        if record.snapshot.sequence:
            return record.snapshot.sequence < metadata.next_sequence_number()
        is_parent_known = record.parent_id is None or record.parent_id in self.ancestors
        return is_parent_known and record.parent_id != metadata.current_snapshot_id

    def get_output_paths(self, record: CommitRecord) -> Sequence[str] | None:
        """Returns the paths of the files that hold a commit's rows, if they are still known."""
        if record.output_paths is not None:
            return record.output_paths
        files = self.find_output_files(record)
        return None if files is None else tuple(file.file_path for file in files)

    def find_output_files(self, record: CommitRecord) -> list[DataFile] | None:
        """Returns a commit's output files as it committed them, or None if any is unavailable."""
        summary, snapshot = record.summary, find_snapshot(self.table, record.snapshot_id)
        added = ManifestIndex(self.config, snapshot).get_added_files()
        if record.output_paths is None:
            # Only the record distinguishes its own files from those that it restored or retained.
            if snapshot is None or summary.restored_file_count or summary.retained_file_count:
                return None
            return [file for file in added if not is_rewritten_file(file)]
        paths = set(record.output_paths)
        files = [file for file in added if file.file_path in paths]
        if len(files) < len(paths) and summary.retained_file_count:
            superseded = self.find_commits(summary.supersedes).values()
            retained = (
                file for prior in superseded for file in self.find_output_files(prior) or ()
            )
            files += [file for file in retained if file.file_path in paths]
        if len(files) < len(paths):
            files = [live_file.file for live_file in self.find_live_output_files(record)]
        return files if len(files) == len(paths) else None

    def find_live_output_files(self, record: CommitRecord) -> list[LiveDataFile]:
        if not (file_ids := set(map(get_file_id, self.get_output_paths(record) or ()))):
            return []
        min_sequence = 0 if record.summary.retained_file_count else record.snapshot.sequence
        candidates = self.current.find_files(record.rows, min_sequence)
        return [live_file for live_file in candidates if get_file_id(live_file.path) in file_ids]

    def find_commits(self, snapshot_ids: Collection[int]) -> dict[int, CommitRecord]:
        """Returns Orca's commits among some snapshots, whether or not those have been expired."""
        if not snapshot_ids:
            return {}
        recorded = self.commit_log.find_commits(self.table_uuid, snapshot_ids)
        records = {record.snapshot_id: record for record in recorded}
        for snapshot in self.table.metadata.snapshots:
            is_missing = (
                snapshot.snapshot_id in snapshot_ids and snapshot.snapshot_id not in records
            )
            if is_missing and (record := self.parse_commit(snapshot)):
                records[snapshot.snapshot_id] = record
        return records

    def parse_commit(self, snapshot: Snapshot) -> CommitRecord | None:
        return parse_commit(self.table, self.dataset, snapshot)

    def _add_related_summaries(self, identity: AttemptIdentity) -> None:
        """Summaries show what a state database has lost, and what a `Ctx` without one did."""
        # Parsing every summary would make each commit slower as the history grows.
        run_key, token_key, group_key, keys_key, started_key = map(
            get_property_key, ("run", "token", "run_group", "keys", "started_at_us")
        )
        run, keys, started = str(identity.run), set(identity.keys), str(identity.started_at_us)
        for snapshot_id, snapshot in self.ancestors.items():
            properties = get_summary_properties(snapshot)
            is_related = properties.get(run_key) == run or identity.run_group in (
                properties.get(token_key),
                properties.get(group_key),
            )
            if is_related and keys and (commit_keys := properties.get(keys_key)):
                is_related = not keys.isdisjoint(decode_list(commit_keys))
            # The timestamps have equally many digits, so they compare as strings.
            is_later = identity.started_at_us > 0 and properties.get(started_key, "") >= started
            is_needed = (is_related or is_later) and snapshot_id not in self.related_commits
            if is_needed and (record := self.parse_commit(snapshot)):
                self.related_commits[snapshot_id] = record

    def _is_absent_from_ancestry(self, record: CommitRecord) -> bool:
        """Returns whether the intact ancestry reaches back to where a commit would be."""
        if not self.ancestors:
            return True
        oldest = next(reversed(self.ancestors.values()))
        if record.parent_id is not None and (
            record.parent_id in self.ancestors or record.parent_id == oldest.parent_snapshot_id
        ):
            return True
        if build_table_snapshot(self.table, "", oldest).position <= record.snapshot.position:
            return True
        # Expiry cuts parent links, and version 1 has no sequence numbers to identify the first
        # snapshot. An intent that raced for the empty table lost if `oldest` found no files.
        counters = get_summary_properties(oldest)
        return (
            not record.snapshot.sequence
            and record.state is CommitState.PENDING
            and record.parent_id is None
            and "deleted-data-files" not in counters
            and counters.get("total-data-files") == counters.get("added-data-files", "0")
        )

    def _get_status_from_files(self, record: CommitRecord, live_path: str) -> CommitStatus:
        """Two requests of one write share their files, and so can two attempts."""
        adding_id = self._adding_snapshots[get_file_id(live_path)]
        adder = self.related_commits.get(adding_id or 0, record)
        if record.invalidated_by is not None:
            successor = self.find_commits([record.invalidated_by]).get(record.invalidated_by)
            if successor and successor.invalidated_by is None and successor.retained_paths:
                return CommitStatus.SUPERSEDED
        is_own = adder.snapshot_id == record.snapshot_id or live_path in adder.source_keys_by_file
        is_retained = live_path in record.retained_paths
        if is_own or (is_retained and record.state is not CommitState.PENDING):
            return CommitStatus.APPLIED
        return CommitStatus.UNKNOWN if is_retained else CommitStatus.NOT_APPLIED

    @cached_property
    def _invalidating_commits(self) -> dict[int, list[CommitRecord]]:
        commits = defaultdict(list)
        undoes_key, supersedes_key = get_property_key("undoes"), get_property_key("supersedes")
        for snapshot in self.ancestors.values():
            properties = get_summary_properties(snapshot)
            invalidates = undoes_key in properties or supersedes_key in properties
            if invalidates and (record := self.parse_commit(snapshot)):
                for snapshot_id in record.summary.invalidates:
                    commits[snapshot_id].append(record)
        return commits

    @cached_property
    def _adding_snapshots(self) -> dict[str, int | None]:
        """Maps the id of each live file, and of each that Orca compacted, to its snapshot."""
        snapshots = {}
        for entry in self.current.read_live_entries(self.current.manifests):
            path = entry.data_file.file_path
            snapshots[get_file_id(path)] = None if is_restored_copy(path) else entry.snapshot_id
        for compaction in self.commit_log.find_compactions(self.table_uuid):
            outputs = compaction.source_keys_by_file
            if outputs and all(get_file_id(path) in snapshots for path in outputs):
                snapshots |= dict.fromkeys(map(get_file_id, compaction.removed_paths))
        return snapshots


def is_rewritten_file(file: DataFile) -> bool:
    """Returns whether a file holds rows of earlier commits than the one that added it."""
    return file.file_path.endswith(REWRITTEN_FILE_SUFFIX) or is_restored_copy(file.file_path)
