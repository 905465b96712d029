"""Measurement of the rows that earlier segments share with new ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from cfspark.schemas.ledger import Segment, SegmentKey, TimeSpan

EARLIEST_TIME = -(2**62)


class Comparison(NamedTuple):
    """Groups of earlier segments, each compared as a whole with all rows of `new_segments`."""

    new_segments: Sequence[Segment]
    groups: Sequence[Sequence[Segment]]


class Match(NamedTuple):
    """The rows of a group that have a counterpart. A new row is the counterpart of at most one earlier row."""

    row_count: int = 0
    distinct_count: int = 0
    start_time: int | None = None  # of the earliest matched row


class MatchKey(NamedTuple):
    """With `is_exact`, all fields must be equal. Otherwise the value may differ, and user and item may be swapped."""

    comparison_index: int
    group_index: int
    is_exact: bool


class RowIndex(Protocol):
    """Queries on the rows of segments. Rows in a segment's `excluded_spans` are ignored."""

    def find_row_hashes(self, segments: Sequence[Segment], hashes: Collection[int]) -> dict[int, list[SegmentKey]]:
        """Return those of the new `segments` that contain a row with each of `hashes`."""

    def match_rows(self, comparisons: Sequence[Comparison]) -> dict[MatchKey, Match]:
        """Return the matches of each group, omitting empty ones. Earlier groups of a comparison are matched first."""

    def count_rows(self, queries: Sequence[tuple[Sequence[Segment], TimeSpan | None]]) -> list[int]:
        """Return for each query the number of rows of its segments within its span, or of all if it is None."""


@dataclass(frozen=True)
class Coverage:
    """A `Match`, and the rows that it covers: those from its first row to the end of the new segments.

    Without times `span` is None, and a match covers the whole group.
    """

    match_count: int
    distinct_count: int
    span: TimeSpan | None
    covered_count: int

    @property
    def fraction(self) -> float:
        return self.match_count / self.covered_count if self.match_count else 0


@dataclass(frozen=True)
class Overlap:
    """How a group of earlier segments relates to new ones.

    Attributes:
        row_count: The group's rows that count.
        identical: Its rows that the new segments repeat exactly.
        similar: Its rows that they repeat, possibly with another value or with user and item swapped.
        new_span: The time span of the new segments, or None if either side has no times.
        count_in_new_span: The group's rows within `new_span`.
        new_count: The rows of the new segments.
        earlier_new_count: Those of them that are no later than the group's last row.
    """

    row_count: int
    identical: Coverage
    similar: Coverage
    new_span: TimeSpan | None
    count_in_new_span: int
    new_count: int
    earlier_new_count: int


def get_joint_span(segments: Sequence[Segment]) -> TimeSpan | None:
    """Return the smallest span that holds the events of those `segments` that have times."""
    spans = [segment.time_span for segment in segments if segment.time_span]
    return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None


def can_share_rows(first: Segment, second: Segment) -> bool:
    """Return whether two segments overlap in time, or both have no times."""
    if first.time_span and second.time_span:
        return first.time_span[0] <= second.time_span[1] and second.time_span[0] <= first.time_span[1]
    return first.time_span == second.time_span


def measure_overlaps(index: RowIndex, comparisons: Sequence[Comparison]) -> list[list[Overlap]]:
    """Return the overlap of each group of each comparison, with two queries of `index` in all."""
    if not comparisons:
        return []
    matches = index.match_rows(comparisons)
    queries: list[tuple[Sequence[Segment], TimeSpan | None]] = []
    pending = []
    for comparison_index, (new_segments, groups) in enumerate(comparisons):
        for group_index, group in enumerate(groups):
            group_span = get_joint_span(group)
            new_span = get_joint_span(new_segments) if group_span else None
            pair = [matches.get(MatchKey(comparison_index, group_index, exact), Match()) for exact in (True, False)]
            spans = [(match.start_time, new_span[1]) if new_span and match.start_time else None for match in pair]
            queries += [(group, span) for span in (None, new_span, *spans)]
            queries.append((new_segments, (EARLIEST_TIME, group_span[1]) if group_span else None))
            pending.append((comparison_index, pair, spans, new_span))
    counts = iter(index.count_rows(queries))
    overlaps: list[list[Overlap]] = [[] for _ in comparisons]
    for comparison_index, pair, spans, new_span in pending:
        row_count, count_in_new_span = next(counts), next(counts)
        identical, similar = (
            Coverage(match.row_count, match.distinct_count, span, next(counts))
            for match, span in zip(pair, spans, strict=True)
        )
        new_count = sum(segment.row_count for segment in comparisons[comparison_index].new_segments)
        overlap = Overlap(row_count, identical, similar, new_span, count_in_new_span, new_count, next(counts))
        overlaps[comparison_index].append(overlap)
    return overlaps
