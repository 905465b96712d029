"""Which new files have taken the position of which earlier ones, judged by their names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from cfspark.filesystem import decode_file_name, is_under
from cfspark.ingest.discovery import SourceChanges
from cfspark.ingest.listing import strip_compression_suffix
from cfspark.schemas.ledger import FileEntry
from cfspark.storage.ledger import Ledger

# The names under which Spark, Hive and Redshift write the parts of one data set.
PART_NAME = re.compile(r"part[-_]|\d{6}_\d|.*_part_\d")


@dataclass(frozen=True)
class Overwrite:
    """One file, a directory of part files, or files of a Delta table, whose content has changed.

    Attributes:
        changes: The source.
        old_entries: The ledger's entries of the overwritten files.
        new_entries: The entries of the files that took their position.
        history_names: The names of files that were overwritten there earlier.
    """

    changes: SourceChanges
    old_entries: list[FileEntry]
    new_entries: list[FileEntry]
    history_names: frozenset[str] = frozenset()

    @property
    def is_same_name(self) -> bool:
        names = {strip_compression_suffix(entry.name) for entry in self.old_entries + self.new_entries}
        return len(names) == 1 and bool(self.new_entries)

    @property
    def location(self) -> str:
        """The deepest path that holds all overwritten files."""
        paths = [decode_file_name(entry.name).split("/") for entry in self.old_entries]
        common_parts = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        return "/".join(parts[0] for parts in common_parts)


def find_overwrites(ledger: Ledger, changes: SourceChanges) -> Iterator[Overwrite]:
    """Yield the overwrites of one source. Each changed entry is in at most one."""
    missing_by_stem = {(e.reader_index, strip_compression_suffix(e.name)): e for e in changes.missing_entries}
    previous_entries = {}
    for entry in changes.changed_entries:
        previous = missing_by_stem.get((entry.reader_index, strip_compression_suffix(entry.name)))
        if previous := previous or ledger.files.get(entry.key):
            previous_entries[entry.key] = previous
    # A file that is read again only because its source's settings changed has not been overwritten.
    entries = [entry for entry in changes.changed_entries if not is_reread(entry, previous_entries.get(entry.key))]

    def create_overwrite(directory: str, new_entries: list[FileEntry], missing: list[FileEntry]) -> Overwrite:
        old_entries = {entry.key: entry for entry in missing}
        for entry in new_entries:
            if previous := previous_entries.get(entry.key):
                old_entries[previous.key] = previous
        names = [entry.name for entry in absent_entries if is_under(decode_file_name(entry.name), directory)]
        return Overwrite(changes, list(old_entries.values()), new_entries, frozenset(names))

    absent_entries = [entry for entry in ledger.files.values() if not entry.is_present]
    if changes.listing.is_delta:
        candidates = [create_overwrite(changes.listing.directory, entries, changes.missing_entries)]
    else:
        reread_entries = set(changes.changed_entries) - set(entries)
        intact_directories = {None, *map(_get_part_directory, [*changes.unchanged_entries, *reread_entries])}
        new_parts = defaultdict(list)
        candidates = []
        for entry in entries:
            if (directory := _get_part_directory(entry)) not in intact_directories:
                new_parts[directory].append(entry)
            elif previous := previous_entries.get(entry.key):
                candidates.append(Overwrite(changes, [previous], [entry]))
        for directory, parts in new_parts.items():
            missing = [entry for entry in changes.missing_entries if _get_part_directory(entry) == directory]
            candidates.append(create_overwrite(directory or "", parts, missing))
    return (overwrite for overwrite in candidates if overwrite.old_entries)


def is_reread(entry: FileEntry, previous: FileEntry | None) -> bool:
    """Return whether the changed `entry` is the same file as `previous`, read with other settings."""
    return previous is not None and (previous.name, previous.version) == (entry.name, entry.version)


def _get_part_directory(entry: FileEntry) -> str | None:
    directory, _, name = decode_file_name(entry.name).rpartition("/")
    return directory if PART_NAME.match(name) else None
