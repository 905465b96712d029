"""A format 1 root with ids like `13.00` continues with ids like `13`."""

import json
from datetime import date
from hashlib import sha256

from cfspark.config import Events, Source
from cfspark.config.run_date import RunDate
from cfspark.ingest.loading import load_events
from cfspark.storage.erasure import compute_key_digest
from cfspark.storage.table_store import TableStore


def test_histories_are_joined_and_an_erased_user_stays_out(spark, harness):
    store = TableStore(str(harness.root), lambda: spark)
    columns = "'13.00' user, '7.00' item, 1d value, timestamp'2024-03-01' time, 'event' type, string(NULL) event_id"
    store.append_rows("events", spark.sql(f"SELECT {columns}, 'old' file, 1L load"))
    store.append_rows("erased", spark.sql(f"SELECT '{sha256(b'key14.00').hexdigest()}' digest"))
    entry = {"source": 0, "file": "old", "stamp": "1@1/s", "fingerprint": "", "load": 1, "rows_of": "old"}
    for name, record in {
        "ledger/1": [{"date": "2024-03-01", "id": 1, "entries": [entry]}],
        "erasure/key": {"key": "key", "check": compute_key_digest("key")},
        "erasure/purge": {"started": 0, "finished": 0},
    }.items():
        store.file_system.write_text(store.get_path(f"{name}.json"), json.dumps(record))

    harness.write_events("new.csv", [("13.00", "7.00", 1, "2024-03-02"), ("14.00", "7.00", 1, "2024-03-02")])
    run_date = RunDate(date(2024, 3, 2), date(2024, 3, 2), "UTC")
    ledger = load_events(store, [Source(path=str(harness.events))], Events(), run_date)
    assert [row[:2] for row in ledger.select_events(store.read_table("events")).select("user", "item").collect()] == [
        ("13", "7")
    ] * 2
    assert ledger.loads[-1].rejected_counts == {"erased user": 1}
