"""The rules that decide, from their overlap, whether new rows replace earlier ones or add to them."""

from dataclasses import dataclass
from enum import Enum, auto

from cfspark.ingest.overlap import Coverage, Overlap
from cfspark.schemas.ledger import TimeSpan

# New data that repeats this fraction of the events that it covers is another version of them.
CORRECTION_FRACTION = 2 / 3
# Two unrelated files may share fewer distinct rows than this by chance.
MIN_EVIDENCE_ROWS = 10


class Verdict(Enum):
    """The outcomes other than a `Replacement`."""

    KEEP = auto()
    AMBIGUOUS = auto()


@dataclass(frozen=True)
class Replacement:
    """The `row_count` earlier events within `span`, or all of them if it is None, stop counting."""

    span: TimeSpan | None
    row_count: int


@dataclass(frozen=True, kw_only=True)
class OverwriteFacts:
    """What is known about an overwritten file, directory or table, apart from its rows.

    Attributes:
        is_latest_version: The earlier rows are the content that was just overwritten, not an older version.
        is_foreign: They were read from another file, which absorbed an older version.
        is_archived: The overwritten content is still listed under another name.
        is_same_name: One file was overwritten, not a directory or a table's files.
        advances: The new data ends later than the overwritten content.
        has_event_ids: Repeated events are dropped by their id.
        keep_overwritten: The setting of the source.
    """

    is_latest_version: bool
    is_foreign: bool
    is_archived: bool
    is_same_name: bool
    advances: bool
    has_event_ids: bool
    keep_overwritten: bool


def decide_overwrite(overlap: Overlap, facts: OverwriteFacts) -> Replacement | Verdict:
    """Decide what becomes of events whose file, directory or table was overwritten."""
    if not overlap.new_span:
        return _decide_overwrite_without_times(overlap, facts)
    similar = overlap.similar
    whole_span = Replacement(overlap.new_span, overlap.count_in_new_span)
    if not overlap.count_in_new_span:
        return Verdict.KEEP
    is_correction = similar.match_count >= CORRECTION_FRACTION * overlap.count_in_new_span
    if is_correction and facts.is_latest_version and not facts.advances:
        return whole_span
    # The replaced span starts at the first repeated event, so that a late event in a rolling export cannot widen it.
    if similar.fraction >= (1 if facts.is_foreign else CORRECTION_FRACTION):
        return _replace_covered_rows(similar)
    if facts.keep_overwritten or facts.is_archived:
        return Verdict.KEEP
    is_same_period = facts.is_latest_version and 2 * overlap.earlier_new_count >= overlap.new_count
    if is_same_period and _is_other_delivery_of_period(overlap, overlap.new_span):
        return whole_span
    has_only_late_events = not is_same_period and not similar.match_count
    return Verdict.KEEP if has_only_late_events or facts.has_event_ids else Verdict.AMBIGUOUS


def decide_redelivery(overlap: Overlap, is_gone: bool, keep_overwritten: bool) -> Replacement | Verdict:
    """Decide what becomes of events that files of other names may repeat.

    Args:
        overlap: How the new files repeat the events.
        is_gone: The events' file no longer exists, so the new files may be its compacted or renamed form.
        keep_overwritten: The setting of the source.
    """
    is_correctable = is_gone and overlap.new_span is not None
    coverage = overlap.similar if is_correctable else overlap.identical
    is_significant = coverage.distinct_count >= MIN_EVIDENCE_ROWS
    is_whole_file = is_gone and coverage.covered_count == overlap.row_count
    if coverage.fraction >= (CORRECTION_FRACTION if is_correctable else 1) and (is_significant or is_whole_file):
        return _replace_covered_rows(coverage)
    may_be_correction = is_significant and coverage.fraction >= CORRECTION_FRACTION
    return Verdict.AMBIGUOUS if is_gone and may_be_correction and not keep_overwritten else Verdict.KEEP


def _decide_overwrite_without_times(overlap: Overlap, facts: OverwriteFacts) -> Replacement | Verdict:
    everything = Replacement(None, overlap.row_count)
    if facts.keep_overwritten:
        is_significant = facts.is_same_name or overlap.identical.distinct_count >= MIN_EVIDENCE_ROWS
        return everything if overlap.identical.fraction == 1 and is_significant else Verdict.KEEP
    if overlap.similar.fraction >= CORRECTION_FRACTION:
        return everything
    return Verdict.KEEP if facts.is_archived or facts.has_event_ids else Verdict.AMBIGUOUS


def _is_other_delivery_of_period(overlap: Overlap, new_span: TimeSpan) -> bool:
    """A few late events, or a later batch that has only a date, are not."""
    start_time, end_time = new_span
    covers_period = overlap.count_in_new_span >= CORRECTION_FRACTION * overlap.row_count
    min_row_count = min(2 * MIN_EVIDENCE_ROWS, CORRECTION_FRACTION * overlap.count_in_new_span)
    return start_time < end_time and covers_period and overlap.new_count >= min_row_count


def _replace_covered_rows(coverage: Coverage) -> Replacement:
    return Replacement(coverage.span, coverage.covered_count)
