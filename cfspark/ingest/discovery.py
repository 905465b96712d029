"""Comparison of each source's file listing with the ledger."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import SparkSession
from pyspark.sql import functions as F
lazy from delta import DeltaTable

from cfspark.config import Source
from cfspark.engine.jvm import get_file_system
from cfspark.filesystem import decode_file_name, is_under, to_uri
from cfspark.ingest.listing import FileInfo, is_delta, list_files
from cfspark.schemas.base import compute_digest
from cfspark.schemas.ledger import FileEntry
from cfspark.storage.ledger import Ledger
from cfspark.storage.table_store import TableStore, get_delta_log_version

POLICY_KEYS = {"max_rejected", "keep_overwritten"}  # source settings that do not affect how a file is parsed
ROW_EDIT_OPERATIONS = {"OPTIMIZE", "REORG", "UPDATE", "MERGE", "DELETE", "RESTORE"}


@dataclass(frozen=True)
class SourceListing:
    """The current files of one source.

    Attributes:
        source: The source's settings.
        directory: The qualified path, or table name, that contains all of the source's files.
        files: The files.
        is_delta: The source is a Delta table given by its path.
        table_version: The version of that table, read before it was listed.
        has_only_row_edits: Since the last load, that table lost files only to ROW_EDIT_OPERATIONS, never to an
            overwrite. Its new files then replace the removed ones exactly.
    """

    source: Source
    directory: str
    files: Sequence[FileInfo]
    is_delta: bool = False
    table_version: int | None = None
    has_only_row_edits: bool = False


@dataclass
class SourceChanges:
    """How one source differs from the ledger.

    Attributes:
        listing: The source's current files.
        load_id: The load that will hold the rows of `files_to_read`.
        files_to_read: The files that are new or changed, or whose source settings changed.
        changed_entries: The entries of `files_to_read`, without a segment.
        unchanged_entries: The ledger's entries of the other listed files.
        missing_entries: The ledger's entries of the files that have disappeared since the last load.
        has_history: The ledger has an entry under the source's directory.
    """

    listing: SourceListing
    load_id: int
    files_to_read: list[FileInfo] = field(default_factory=list)
    changed_entries: list[FileEntry] = field(default_factory=list)
    unchanged_entries: list[FileEntry] = field(default_factory=list)
    missing_entries: list[FileEntry] = field(default_factory=list)
    has_history: bool = False


def compute_settings_digest(source: Source, timezone: str) -> str:
    """Identify how a source's files are parsed. If the digest changes, every file is read again."""
    return compute_digest([source.model_dump(exclude={"path", *POLICY_KEYS}, exclude_defaults=True), timezone])


def qualify_location(location: str, get_spark: Callable[[], SparkSession]) -> str:
    """Return a path or URI in the spelling of `decode_file_name`, so that the two can be compared."""
    return get_file_system(location, get_spark).qualify_path(location)


def list_source(store: TableStore, ledger: Ledger, source: Source, today: str) -> SourceListing:
    """List the files of `source` that are outside the root. `today` is the version of a catalog table."""
    spark = store.spark
    if not source.path:
        return SourceListing(source, source.location, list_files(spark, source, today))
    file_system = get_file_system(source.path, lambda: spark)
    literal_path = source.path if file_system.exists(source.path) else re.split(r"/[^/]*[*?{\[]", source.path)[0]
    is_delta_table = is_delta(spark, source)
    version = get_delta_log_version(file_system, source.path) if is_delta_table else None
    root = store.file_system.qualify_path(store.location)
    files = [file for file in list_files(spark, source, today) if not is_under(decode_file_name(file.name), root)]
    listing = SourceListing(source, file_system.qualify_path(literal_path or "/"), files, is_delta_table, version)
    loaded_versions = [load.table_version for load in ledger.loads if load.source_location == source.path]
    loaded_version = loaded_versions[-1] if loaded_versions else None
    if version is None or loaded_version is None or version <= loaded_version:
        return listing
    return replace(listing, has_only_row_edits=_has_only_row_edits(spark, source, loaded_version))


def detect_changes(
    ledger: Ledger, listings: Sequence[SourceListing], timezone: str, first_load_id: int, exists: Callable[[str], bool]
) -> list[SourceChanges]:
    """Compare listings with the ledger.

    Args:
        ledger: The committed state.
        listings: One listing for each source.
        timezone: The zone of times that name none.
        first_load_id: The load id of the first source. The others get the following ids.
        exists: Tells whether a decoded file name exists, since an unlisted file may only have stopped matching a glob.
    """
    listed_names = {file.name for listing in listings for file in listing.files}
    reader_counts = Counter[str]()
    all_changes = []
    for load_id, listing in enumerate(listings, first_load_id):
        changes = SourceChanges(listing, load_id)
        settings_digest = compute_settings_digest(listing.source, timezone)
        for file in listing.files:
            entry = FileEntry(
                reader_index=reader_counts[file.name],
                name=file.name,
                version=file.version,
                settings_digest=settings_digest,
            )
            reader_counts[file.name] += 1
            previous = ledger.files.get(entry.key)
            if previous and (previous.version, previous.settings_digest) == (entry.version, settings_digest):
                changes.unchanged_entries.append(previous)
            else:
                changes.files_to_read.append(file)
                changes.changed_entries.append(entry)
        for entry in ledger.files.values():
            path = decode_file_name(entry.name)
            if is_under(path, listing.directory):
                changes.has_history = True
                if entry.is_present and entry.name not in listed_names and (listing.is_delta or not exists(path)):
                    changes.missing_entries.append(entry)
        all_changes.append(changes)
    return all_changes


def _has_only_row_edits(spark: SparkSession, source: Source, loaded_version: int) -> bool:
    history = DeltaTable.forPath(spark, to_uri(source.path or "")).history().where(F.col("version") > loaded_version)
    commits = history.select("version", "operation", F.try_element_at("operationParameters", F.lit("mode"))).collect()
    if min(version for version, _, _ in commits) > loaded_version + 1:  # the log has expired
        return False
    # With keep_overwritten, a DELETE may be the table's retention policy.
    edits = ROW_EDIT_OPERATIONS - {"DELETE"} if source.keep_overwritten else ROW_EDIT_OPERATIONS
    operations = {operation for _, operation, mode in commits if mode != "Append"}
    metadata_prefixes = "VACUUM", "SET ", "UNSET ", "ADD ", "CHANGE ", "UPGRADE "
    return all(operation in edits or operation.startswith(metadata_prefixes) for operation in operations)
