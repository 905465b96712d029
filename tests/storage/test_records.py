"""Stored keys and digests, which must not change, and the ledger's records."""

import json
from datetime import date

import pytest

from cfspark.config import Config, Source
from cfspark.errors import InputError
from cfspark.ingest.discovery import compute_settings_digest
from cfspark.ingest.listing import FileInfo
from cfspark.pipeline.runner import compute_release_digest
from cfspark.schemas.base import Record
from cfspark.schemas.ledger import Load
from cfspark.storage.erasure import compute_key_digest
from cfspark.storage.ledger import commit_loads, compact_ledger, read_ledger
from cfspark.storage.releases import compute_config_digest
from cfspark.storage.table_store import TableStore


@pytest.fixture
def store(tmp_path):
    return TableStore(str(tmp_path), None)


def test_digests_are_stable():
    assert compute_settings_digest(Source(path="/events", keep_overwritten=True), "UTC") == "f58082fe9157"
    assert compute_settings_digest(Source(path="/events", user="id", time_format="d/M/y"), "UTC") == "b1d0d39f8bdb"
    assert (
        compute_config_digest(Config(root="/a", lists={"n": 10})) == compute_config_digest(Config()) == "44136fa355b3"
    )
    assert compute_config_digest(Config(model={"rank": 4})) == "ccfc570daecf"
    assert compute_release_digest("a", [1], [FileInfo("file:/i.csv", "file:/i.csv", "csv", 9, "9@1")]) == "992111a7b56f"
    assert compute_key_digest("key")[:16] == "1d5e4e17e60fed91"


def test_record_field_without_a_declared_key_is_refused():
    with pytest.raises(TypeError, match="declare_key"):

        class Untyped(Record):
            row_count: int


def test_format_1_ledger_keeps_its_active_rows_through_compaction(store):
    def write_load(load_id, *entries):
        keys = "file", "stamp", "load", "rows_of"
        entries = [dict(zip(keys, entry, strict=True), source=0, fingerprint="") for entry in entries]
        record = {"date": "2024-03-01", "id": load_id, "entries": entries, "read": 1, "duplicate": 0, "rejected": {}}
        store.file_system.write_text(store.get_path(f"ledger/{load_id}.json"), json.dumps([record]))

    write_load(1, *((name, "1@1/s", 1, name) for name in ("corrected", "moved", "retracted")))
    write_load(
        2, ("corrected", "2@2/s", 2, "corrected"), ("archive", "1@1/s", 1, "moved"), ("moved", "replaced", 0, "")
    )
    write_load(3, ("retracted", "1@1/s", 0, ""))
    for _ in range(2):
        ledger = read_ledger(store)
        assert {key for key, segment in ledger.segments.items() if segment.is_active} == {
            (1, "moved"),
            (2, "corrected"),
        }
        assert all(segment.is_active for segment in ledger.select_loads([1]).segments.values())
        assert (ledger.files[0, "corrected"].version, ledger.files[0, "retracted"].is_retracted) == ("2@2", True)
        compact_ledger(store, ledger)
    assert len(store.list_directory("ledger")) == 1


def test_ledger_opened_during_compaction_is_whole(store, monkeypatch):
    for load_id in (1, 2, 3):
        commit_loads(store, [Load(id=load_id, day=date.min)])
    other_store, read_json = TableStore(store.location, None), store.read_json

    def compact_and_read(name):
        compact_ledger(other_store, read_ledger(other_store))
        return read_json(name)

    monkeypatch.setattr(store, "read_json", compact_and_read)
    assert [load.id for load in read_ledger(store).loads] == [1, 2, 3]


def test_ledger_of_a_later_format_is_refused(store):
    commit_loads(store, [Load(id=1, day=date.min, format_version=99)])
    with pytest.raises(InputError, match="format version 99"):
        read_ledger(store)
