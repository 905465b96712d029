"""Retraction of loaded files."""

from datetime import date

from cfspark.errors import InputError
from cfspark.filesystem import decode_file_name, is_under
from cfspark.ingest.discovery import qualify_location
from cfspark.schemas.ledger import Load
from cfspark.storage.ledger import Ledger, commit_loads, create_load_id, read_ledger
from cfspark.storage.table_store import TableStore
lazy from cfspark.ingest.row_index import SparkRowIndex

RETRACTED = "retracted"


def retract_path(store: TableStore, path: str, day: date) -> Load:
    """Stop counting the events of a file, a directory or a catalog table. The caller holds the lease.

    Returns:
        The committed record.

    Raises:
        InputError: Nothing has been loaded from `path`.
    """
    ledger = read_ledger(store)
    is_table = "/" not in path and any(entry.name == path for entry in ledger.files.values())
    load = plan_retraction(ledger, path if is_table else qualify_location(path, lambda: store.spark), day)
    segments = [earlier for segment in load.segments if (earlier := ledger.segments[segment.key]).is_active]
    if segments:
        (row_count,) = SparkRowIndex(store.read_table("events")).count_rows([(segments, None)])
        load_ids = sorted({segment.load_id for segment in segments})
        load = load.copy_with(withdrawn_counts={RETRACTED: row_count}, withdrawn_load_ids=load_ids)
    commit_loads(store, [load])
    return load


def plan_retraction(ledger: Ledger, path: str, day: date) -> Load:
    """Return the record that retracts the qualified `path`. A retracted file counts again once it changes.

    Of a file that is overwritten with new events, only the latest delivery is retracted; of a directory, everything.
    Events that also have a listed copy elsewhere keep counting.

    Raises:
        InputError: Nothing has been loaded from `path`.
    """
    loaded_entries = [entry for entry in ledger.files.values() if entry.segment_key and not entry.is_retracted]
    entries = {entry.key: entry for entry in loaded_entries if is_under(decode_file_name(entry.name), path)}
    if not entries:
        raise InputError(f"No loaded file is at or under {path}.")
    copied_keys = {entry.segment_key for entry in loaded_entries if entry.is_present and entry.key not in entries}
    latest_keys = {entry.segment_key for entry in entries.values()}
    names = {entry.name for entry in entries.values()}
    segments = []
    for segment in ledger.segments.values():
        is_in_directory = decode_file_name(segment.file).startswith(f"{path}/")
        # A later copy of a version that the retracted file had replaced must count.
        was_replaced = not segment.is_active and not names.isdisjoint([segment.file, *segment.successor_files])
        if was_replaced or ((segment.key in latest_keys or is_in_directory) and segment.key not in copied_keys):
            segments.append(segment.copy_with(is_active=False, is_retracted=True))
    files = [entry.copy_with(is_retracted=True) for entry in entries.values()]
    return Load(id=create_load_id(ledger), day=day, files=files, segments=segments)
