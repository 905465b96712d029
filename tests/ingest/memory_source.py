"""A source directory, an events table and a `RowIndex` in memory, which drive the real ledger logic without Spark."""

from collections import Counter
from datetime import date
from itertools import count
from typing import NamedTuple
from zlib import crc32

from cfspark.config import Source
from cfspark.ingest.discovery import SourceListing, detect_changes
from cfspark.ingest.listing import FileInfo
from cfspark.ingest.overlap import Match, MatchKey
from cfspark.ingest.reconciliation import reconcile_changes
from cfspark.ingest.retraction import plan_retraction
from cfspark.schemas.ledger import Load, SegmentStats
from cfspark.storage.ledger import Ledger, create_load_id

DIRECTORY = "/events"
DAY = date(2024, 3, 1)


class Row(NamedTuple):
    user: str
    item: str
    value: float = 1.0
    time: int | None = None


def hash_row(row):
    return crc32(repr(row).encode())


def summarise_rows(rows):
    times = [row.time for row in rows if row.time]
    return SegmentStats(
        row_count=len(rows),
        checksum=str(sum(map(hash_row, rows))),
        last_row_hash=hash_row(max(rows, key=lambda row: (row.time or 0, hash_row(row)))),
        time_span=(min(times), max(times)) if times else None,
    )


class MemoryRowIndex:
    def __init__(self, rows_by_segment):
        self.rows_by_segment = rows_by_segment

    def get_rows(self, segments):
        return [
            row
            for segment in segments
            if segment.is_active
            for row in self.rows_by_segment[segment.key]
            if not any(start <= row.time <= end for start, end in segment.excluded_spans)
        ]

    def find_row_hashes(self, segments, hashes):
        hits = {
            value: [segment.key for segment in segments if value in map(hash_row, self.rows_by_segment[segment.key])]
            for value in hashes
        }
        return {value: keys for value, keys in hits.items() if keys}

    def match_rows(self, comparisons):
        matches = {}
        for comparison_index, (new_segments, groups) in enumerate(comparisons):
            for is_exact in (True, False):

                def count_keys(segments, is_exact=is_exact):
                    rows = self.get_rows(segments)
                    return Counter(row if is_exact else Row(*sorted(row[:2]), time=row.time) for row in rows)

                available = count_keys(new_segments)
                for group_index, group in enumerate(groups):
                    if matched := available & count_keys(group):
                        start_time = min((row.time for row in matched if row.time), default=None)
                        key = MatchKey(comparison_index, group_index, is_exact)
                        matches[key] = Match(matched.total(), len(matched), start_time)
                        available -= matched
        return matches

    def count_rows(self, queries):
        return [
            sum(not span or span[0] <= (row.time or -(2**63)) <= span[1] for row in self.get_rows(segments))
            for segments, span in queries
        ]


class MemorySource:
    """`files` maps each name to its version and its rows. `read_names` are the files that the latest load read."""

    def __init__(self, **source_settings):
        self.source = Source(path=DIRECTORY, **source_settings)
        self.listing_options = {}
        self.files = {}
        self.ledger = Ledger()
        self.index = MemoryRowIndex({})
        self.read_names = []
        self._versions = count()

    def write_file(self, name, rows):
        self.files[name] = next(self._versions), list(rows)

    def get_rows(self, name):
        return self.files[name][1]

    def move_file(self, name, new_name):
        self.files[new_name] = self.files.pop(name)

    def load_files(self):
        """Commit the changed files, and return the record, or None if there were none."""
        files = [
            FileInfo(f"file:{DIRECTORY}/{name}", name, "csv", len(rows), str(version))
            for name, (version, rows) in sorted(self.files.items())
        ]
        listing = SourceListing(self.source, DIRECTORY, files, **self.listing_options)
        load_id = create_load_id(self.ledger)
        (changes,) = detect_changes(self.ledger, [listing], "UTC", load_id, exists=lambda path: False)
        self.read_names = [file.path for file in changes.files_to_read]
        if not changes.files_to_read and not listing.has_only_row_edits:
            return None
        new_rows = {(load_id, file.name): self.get_rows(file.path) for file in changes.files_to_read}
        self.index.rows_by_segment |= new_rows
        new_stats = {key: summarise_rows(rows) for key, rows in new_rows.items() if rows}
        result = reconcile_changes(self.ledger, [changes], new_stats, self.index)
        load = Load(
            id=load_id,
            day=DAY,
            files=list(result.files.values()),
            segments=list(result.segments.values()),
            read_count=sum(map(len, new_rows.values())),
            duplicate_count=result.duplicate_counts.total(),
            withdrawn_counts=result.withdrawn_counts,
        )
        self._commit_load(load)
        return load

    def retract_path(self, name):
        self._commit_load(plan_retraction(self.ledger, f"{DIRECTORY}/{name}", DAY))

    def count_events(self):
        return Counter(self.index.get_rows(self.ledger.segments.values()))

    def _commit_load(self, load):
        self.ledger = Ledger([*self.ledger.loads, Load.model_validate_json(load.model_dump_json())])
