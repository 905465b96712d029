"""The ledger changes that make every delivered event count exactly once. This module does not query Spark itself.

Each changed file has been read into a new segment. Four steps then decide which rows count:

1. A segment with the checksum of a known one is a copy, and its file refers to the original instead.
2. Earlier events that files of other names repeat, as after a compaction, are replaced.
3. Earlier events whose file, directory or table was overwritten are replaced or kept.
4. New segments that repeat each other, such as two cumulative exports, count once.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cfspark.errors import InputError
from cfspark.filesystem import decode_file_name, is_under
from cfspark.ingest.discovery import SourceChanges
from cfspark.ingest.overlap import Comparison, Overlap, RowIndex, can_share_rows, get_joint_span, measure_overlaps
from cfspark.ingest.overwrites import Overwrite, find_overwrites, is_reread
from cfspark.ingest.replacement import OverwriteFacts, Replacement, Verdict, decide_overwrite, decide_redelivery
from cfspark.schemas.ledger import FileEntry, FileKey, Segment, SegmentKey, SegmentStats
from cfspark.storage.ledger import Ledger

log = logging.getLogger(__name__)

OVERWRITTEN = "overwritten"
CORRECTED = "corrected by another file"
EDITED = "updated or deleted in the source table"
REREAD = "read again with new settings"


@dataclass
class Reconciliation:
    """The changes to commit.

    Attributes:
        files: The changed file entries.
        segments: The new segments, and the earlier ones that changed.
        copied_keys: The new segments that are copies.
        duplicate_counts: The new rows that repeat other rows, by load id.
        withdrawn_counts: The earlier events that stop counting, by reason.
        withdrawn_load_ids: The loads that those events came from.
    """

    files: dict[FileKey, FileEntry] = field(default_factory=dict)
    segments: dict[SegmentKey, Segment] = field(default_factory=dict)
    copied_keys: set[SegmentKey] = field(default_factory=set)
    duplicate_counts: Counter[int] = field(default_factory=Counter)
    withdrawn_counts: Counter[str] = field(default_factory=Counter)
    withdrawn_load_ids: set[int] = field(default_factory=set)


def reconcile_changes(
    ledger: Ledger,
    all_changes: Sequence[SourceChanges],
    new_stats: Mapping[SegmentKey, SegmentStats],
    index: RowIndex,
    load_ids_with_event_ids: Collection[int] = (),
) -> Reconciliation:
    """Decide which rows count once the changed files have been read.

    Args:
        ledger: The committed state, in which every active segment has stats.
        all_changes: The changes of each source.
        new_stats: The summary of each changed file that has usable rows.
        index: Access to the earlier and the new rows.
        load_ids_with_event_ids: The new loads whose events have ids.

    Raises:
        InputError: It is ambiguous whether new rows replace earlier ones or add to them.
    """
    reconciler = _Reconciler(ledger, all_changes, new_stats, index)
    reconciler.resolve_copies()
    reconciler.replace_redelivered_events()
    reconciler.replace_overwritten_events(load_ids_with_event_ids)
    reconciler.merge_new_segments()
    return reconciler.result


class _Reconciler:
    def __init__(
        self,
        ledger: Ledger,
        all_changes: Sequence[SourceChanges],
        new_stats: Mapping[SegmentKey, SegmentStats],
        index: RowIndex,
    ) -> None:
        self.ledger = ledger
        self.changes_by_load = {changes.load_id: changes for changes in all_changes}
        self.new_stats = new_stats
        self.index = index
        self.result = Reconciliation()
        self.segments = dict(ledger.segments)
        self.new_segments: list[Segment] = []
        self.overwrites = [overwrite for changes in all_changes for overwrite in find_overwrites(ledger, changes)]
        self.missing_entries = [entry for changes in all_changes for entry in changes.missing_entries]
        self.keys_by_checksum: dict[str, list[SegmentKey]] = defaultdict(list)
        for segment in self.segments.values():
            if segment.stats:
                self.keys_by_checksum[segment.stats.checksum].append(segment.key)

    def resolve_copies(self) -> None:
        for entry in self.missing_entries:
            self.result.files[entry.key] = entry.copy_with(is_present=False)
        overwriting_keys = {entry.key for overwrite in self.overwrites for entry in overwrite.new_entries}
        changed = [(entry, changes) for changes in self.changes_by_load.values() for entry in changes.changed_entries]
        # A file that the ledger knows is the original, and a new name with the same rows is its copy.
        for entry, changes in sorted(changed, key=lambda pair: pair[0].key not in self.ledger.files):
            self.result.files[entry.key] = self._resolve_entry(entry, changes, entry.key in overwriting_keys)
        for changes in self.changes_by_load.values():
            for entry in changes.unchanged_entries:
                if not entry.is_present:
                    self.result.files[entry.key] = entry.copy_with(is_present=True)

    def replace_redelivered_events(self) -> None:
        new_keys = {segment.key for segment in self.new_segments}
        # An overwritten segment is compared with the files that overwrote it in the next step.
        own_keys: dict[SegmentKey, set[SegmentKey]] = {}
        for overwrite in self.overwrites:
            overwriting_keys = {segment.key for segment in self._get_overwriting_segments(overwrite)}
            own_keys |= dict.fromkeys(self._find_related_keys(overwrite), overwriting_keys)
        displaced_entries = [*self.missing_entries, *(e for o in self.overwrites for e in o.old_entries)]
        listed_keys = self._get_listed_segment_keys()
        missing_keys = {entry.segment_key for entry in self.missing_entries} - listed_keys - own_keys.keys()
        displaced_keys = {entry.segment_key for entry in displaced_entries}

        rivals = {}
        for segment in self.segments.values():
            if segment.is_active and segment.key not in new_keys:
                excluded_keys = own_keys.get(segment.key, set())
                rivals[segment.key] = [new for new in self._find_rivals(segment) if new.key not in excluded_keys]
        containers = self._find_containers({key: rivals[key] for key in rivals.keys() - missing_keys})
        groups = defaultdict(list)
        for key, new_segments in rivals.items():
            if new_segments and (key in missing_keys or key in containers):
                groups[tuple(new_segments)].append([self.segments[key]])
        comparisons = [Comparison(*item) for item in groups.items()]
        for comparison, overlaps in zip(comparisons, measure_overlaps(self.index, comparisons), strict=True):
            source = self.changes_by_load[comparison.new_segments[0].load_id].listing.source
            for (segment,), overlap in zip(comparison.groups, overlaps, strict=True):
                is_gone = segment.key not in listed_keys and (segment.key in displaced_keys or bool(segment.time_span))
                decision = decide_redelivery(overlap, is_gone, source.keep_overwritten)
                location = decode_file_name(segment.file)
                self._apply_decision(decision, [segment], comparison.new_segments, overlap, CORRECTED, location)

    def replace_overwritten_events(self, load_ids_with_event_ids: Collection[int]) -> None:
        pending = []
        for overwrite in self.overwrites:
            if (comparison := self._plan_comparison(overwrite)).groups:
                pending.append((overwrite, comparison))
        all_overlaps = measure_overlaps(self.index, [comparison for _, comparison in pending])
        for (overwrite, comparison), overlaps in zip(pending, all_overlaps, strict=True):
            for group, overlap in zip(comparison.groups, overlaps, strict=True):
                if overwrite.changes.listing.has_only_row_edits:
                    decision: Replacement | Verdict = Replacement(None, overlap.row_count)
                    reason = EDITED
                else:
                    has_event_ids = overwrite.changes.load_id in load_ids_with_event_ids
                    decision = decide_overwrite(overlap, self._collect_facts(overwrite, group, overlap, has_event_ids))
                    reason = OVERWRITTEN
                self._apply_decision(decision, group, comparison.new_segments, overlap, reason, overwrite.location)

    def merge_new_segments(self) -> None:
        def get_sort_key(segment: Segment) -> tuple[int, int, SegmentKey]:
            return segment.time_span[1] if segment.time_span else 0, segment.row_count, segment.key

        rivals = {
            segment.key: [other for other in self._find_rivals(segment) if get_sort_key(other) > get_sort_key(segment)]
            for segment in self.new_segments
        }
        # Of several rolling exports that hold a segment's last row, the next one repeats most of it.
        groups = defaultdict(list)
        for key, containers in self._find_containers(rivals).items():
            groups[min(containers, key=get_sort_key)].append([self.segments[key]])
        comparisons = [Comparison([container], group) for container, group in groups.items()]
        for comparison, overlaps in zip(comparisons, measure_overlaps(self.index, comparisons), strict=True):
            for group, overlap in zip(comparison.groups, overlaps, strict=True):
                decision = decide_redelivery(overlap, is_gone=False, keep_overwritten=False)
                self._apply_decision(decision, group, comparison.new_segments, overlap, CORRECTED, "")

    def _resolve_entry(self, entry: FileEntry, changes: SourceChanges, is_overwriting: bool) -> FileEntry:
        """Return `entry` with its segment, which is a new one unless the file is a copy."""
        previous = self.ledger.files.get(entry.key)
        old = self._get_segment(previous) if previous else None
        segment = Segment(
            load_id=changes.load_id, file=entry.name, stats=self.new_stats.get((changes.load_id, entry.name))
        )
        is_unchanged = bool(old and old.stats and segment.stats and old.stats.checksum == segment.stats.checksum)
        if old and is_reread(entry, previous) and not is_unchanged:
            old_state = self.ledger.segments[old.key]
            segment = segment.copy_with(is_active=old_state.is_active, excluded_spans=old_state.excluded_spans)
            if old.is_active:
                self._store_segment(old.copy_with(is_active=False, is_retracted=True))
                self._record_withdrawal([old], old.row_count, REREAD)
        if not segment.stats:
            return entry.copy_with(segment_key=old and old.key)
        original = old if is_unchanged else self._find_original(segment, segment.stats, changes, is_overwriting)
        if not original:
            self.keys_by_checksum[segment.stats.checksum].append(segment.key)
            self._store_segment(segment)
            if segment.is_active:
                self.new_segments.append(segment)
            return entry.copy_with(segment_key=segment.key)
        if original.file != entry.name:
            log.info("%s has the rows of %s, and counts once", *map(decode_file_name, (entry.name, original.file)))
        self._store_segment(segment.copy_with(stats=None, is_active=False))
        self.result.copied_keys.add(segment.key)
        self.result.duplicate_counts[segment.load_id] += segment.row_count
        return entry.copy_with(segment_key=original.key, is_retracted=original.is_retracted)

    def _find_original(
        self, segment: Segment, stats: SegmentStats, changes: SourceChanges, is_overwriting: bool
    ) -> Segment | None:
        for key in reversed(self.keys_by_checksum[stats.checksum]):
            other = self.segments[key]
            if other.is_retracted:  # it stays retracted if it was only moved
                is_original = any(entry.is_retracted and entry.segment_key == key for entry in self.missing_entries)
            else:  # overwriting a file with an older version restores that version
                is_original = not is_overwriting or (other.is_active and not other.excluded_spans)
            if is_original and not _are_distinct_parts(segment, other, changes):
                return other
        return None

    def _find_rivals(self, segment: Segment) -> list[Segment]:
        """Return the new segments that may repeat rows of `segment`."""
        return [
            new
            for new in self.new_segments
            if can_share_rows(new, segment) and not _are_distinct_parts(new, segment, self.changes_by_load[new.load_id])
        ]

    def _find_containers(self, rivals: Mapping[SegmentKey, Sequence[Segment]]) -> dict[SegmentKey, list[Segment]]:
        """Return for each segment those of its rivals that contain its last row, if any do."""
        hashes = {key: stats.last_row_hash for key in rivals if rivals[key] and (stats := self.segments[key].stats)}
        if not hashes:
            return {}
        searched = {rival.key: rival for key in hashes for rival in rivals[key]}
        hits = self.index.find_row_hashes(list(searched.values()), set(hashes.values()))
        containers = {key: [rival for rival in rivals[key] if rival.key in hits.get(hashes[key], ())] for key in hashes}
        return {key: segments for key, segments in containers.items() if segments}

    def _plan_comparison(self, overwrite: Overwrite) -> Comparison:
        """The first group is the overwritten content. The others are its older versions that overlap in time."""
        old_segments = self._get_segments(overwrite.old_entries)
        overwriting = self._get_overwriting_segments(overwrite)
        new_segments = [segment for segment in overwriting if segment not in old_segments]
        latest = [segment for segment in old_segments if segment.is_active and segment not in overwriting]
        if overwrite.changes.listing.has_only_row_edits:
            return Comparison(new_segments, [latest] if latest else [])
        new_span = get_joint_span(new_segments)

        def is_affected(segment: Segment) -> bool:
            if new_span and segment.time_span:
                return segment.time_span[0] <= new_span[1] and new_span[0] <= segment.time_span[1]
            return bool(new_segments) and segment in latest

        older_versions = defaultdict(list)
        for key in sorted(self._find_related_keys(overwrite)):
            segment = self.segments[key]
            if segment not in latest and segment not in overwriting and is_affected(segment):
                older_versions[segment.load_id].append(segment)
        groups = [latest] if any(map(is_affected, latest)) else []
        return Comparison(new_segments, [*groups, *older_versions.values()])

    def _collect_facts(
        self, overwrite: Overwrite, group: Sequence[Segment], overlap: Overlap, has_event_ids: bool
    ) -> OverwriteFacts:
        old_segments = self._get_segments(overwrite.old_entries)
        old_span = get_joint_span(old_segments)
        is_latest_version = group[0].key in {segment.key for segment in old_segments}
        # A copy that was listed together with the original does not show that the original has been archived.
        was_absent = not any(entry.is_present for entry in overwrite.old_entries)
        entries = self.ledger.files | self.result.files if was_absent else self.result.files
        archived_keys = {entry.segment_key for entry in entries.values() if entry.is_present}
        own_names = {segment.file for segment in old_segments} | {entry.name for entry in overwrite.old_entries}
        return OverwriteFacts(
            is_latest_version=is_latest_version,
            is_foreign=not is_latest_version and group[0].file not in own_names | overwrite.history_names,
            is_archived=all(segment.key in archived_keys for segment in group),
            is_same_name=overwrite.is_same_name,
            advances=bool(overlap.new_span and old_span and overlap.new_span[1] > old_span[1]),
            has_event_ids=has_event_ids,
            keep_overwritten=overwrite.changes.listing.source.keep_overwritten,
        )

    def _find_related_keys(self, overwrite: Overwrite) -> set[SegmentKey]:
        """Return the active earlier segments that hold any version of the overwritten files."""
        old_segments = self._get_segments(overwrite.old_entries)
        names = {entry.name for entry in overwrite.old_entries} | {segment.file for segment in old_segments}
        pending_names = names | overwrite.history_names
        visited_names: set[str] = set()
        keys = set()
        while pending_names:
            visited_names |= pending_names
            related = [segment for segment in self.ledger.segments.values() if segment.file in pending_names]
            keys |= {segment.key for segment in related if self.segments[segment.key].is_active}
            pending_names = {name for segment in related for name in segment.successor_files} - visited_names
        return keys

    def _apply_decision(
        self,
        decision: Replacement | Verdict,
        group: Sequence[Segment],
        new_segments: Sequence[Segment],
        overlap: Overlap,
        reason: str,
        location: str,
    ) -> None:
        if decision is Verdict.AMBIGUOUS:
            raise InputError(
                f"Cannot tell whether {overlap.new_count:,} new rows replace the {overlap.row_count:,} events loaded "
                f"from {location} or add to them ({overlap.similar.match_count:,} are the same). Nothing was loaded. "
                "If each delivery holds only new events, set sources.keep_overwritten = true. If this one replaces "
                f"the earlier events, first run `cfspark retract {location}`."
            )
        if not isinstance(decision, Replacement):
            return
        for key in (segment.key for segment in group):
            segment = self.segments[key]
            successors = {*segment.successor_files, *(new.file for new in new_segments if reason == CORRECTED)}
            segment = segment.copy_with(successor_files=tuple(sorted(successors)))
            if decision.span and decision.row_count < overlap.row_count:
                self._store_segment(segment.copy_with(excluded_spans=(*segment.excluded_spans, decision.span)))
            else:
                self._store_segment(segment.copy_with(is_active=False))
        repeated_count = overlap.identical.match_count
        if load_ids := [new.load_id for new in new_segments if new.load_id in self.changes_by_load]:
            self.result.duplicate_counts[load_ids[0]] += repeated_count
        self._record_withdrawal(group, decision.row_count - repeated_count, reason)

    def _record_withdrawal(self, segments: Sequence[Segment], row_count: int, reason: str) -> None:
        if row_count:
            self.result.withdrawn_counts[reason] += row_count
            self.result.withdrawn_load_ids |= {segment.load_id for segment in segments}

    def _store_segment(self, segment: Segment) -> None:
        self.segments[segment.key] = self.result.segments[segment.key] = segment

    def _get_segment(self, entry: FileEntry) -> Segment | None:
        return self.segments[entry.segment_key] if entry.segment_key and not entry.is_retracted else None

    def _get_segments(self, entries: Iterable[FileEntry]) -> list[Segment]:
        return list(dict.fromkeys(filter(None, map(self._get_segment, entries))))

    def _get_overwriting_segments(self, overwrite: Overwrite) -> list[Segment]:
        return self._get_segments(self.result.files[entry.key] for entry in overwrite.new_entries)

    def _get_listed_segment_keys(self) -> set[SegmentKey | None]:
        return {entry.segment_key for entry in (self.ledger.files | self.result.files).values() if entry.is_present}


def _are_distinct_parts(new: Segment, other: Segment, changes: SourceChanges) -> bool:
    """Equal rows are different events in two files of one Delta table, and in two partitions of one data set."""
    other_path = decode_file_name(other.file)
    if changes.listing.is_delta and is_under(other_path, changes.listing.directory):
        return True
    new_values, other_values = _get_partition_values(decode_file_name(new.file)), _get_partition_values(other_path)
    return any(other_values.get(key, value) != value for key, value in new_values.items())


def _get_partition_values(path: str) -> dict[str, str]:
    return dict(directory.split("=", 1) for directory in path.split("/")[:-1] if "=" in directory)
