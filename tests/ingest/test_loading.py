"""Loading real files and tables. `test_exactly_once` and `test_reconciliation` cover the rules without Spark."""

import gzip
from collections import Counter
from datetime import date

import pytest

from cfspark.config import Events, Source
from cfspark.config.run_date import RunDate
from cfspark.errors import InputError
from cfspark.ingest.loading import load_events, preview_events
from cfspark.ingest.retraction import retract_path
from cfspark.storage.ledger import read_ledger
from cfspark.storage.table_store import TableStore
from tests.support import make_date


class LoadingHarness:
    def __init__(self, spark, root, *sources):
        self.store = TableStore(str(root), lambda: spark)
        self.sources = [Source(**source) for source in sources]

    def load_files(self, day=10):
        """Return (read, kept, duplicate) of each new load."""
        previous_count = len(read_ledger(self.store).loads)
        ledger = load_events(self.store, self.sources, Events(), make_run_date(day))
        return [(load.read_count, load.kept_count, load.duplicate_count) for load in ledger.loads[previous_count:]]

    def count_items(self, day=20):
        return count_items(read_ledger(self.store).select_events(self.store.read_table("events"), make_date(day)))


def make_run_date(day):
    return RunDate(make_date(day), date(2025, 1, 1), "UTC")


def count_items(events):
    return Counter(row.item for row in events.collect())


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.fixture
def loader(spark, harness):
    return LoadingHarness(spark, harness.root, {"path": str(harness.events)})


def test_repeated_event_id_counts_once(harness, loader):
    first, header = ("e1", "u1", "t1", "2024-03-10 10:00:00"), "event_id,user,item,time"
    harness.write_events("10.csv", [first, first, ("e2", "u1", "t1", "2024-03-10 10:00:20")], header)
    assert loader.load_files() == [(3, 2, 1)]
    harness.write_events("11.csv", [first], header)
    assert loader.load_files(11) == [(1, 0, 1)]
    assert loader.count_items() == {"t1": 2}


def test_overwritten_archived_and_retracted_files(harness, loader):
    days = {day: [("u", f"day {day}", 1, f"{make_date(day)} {hour:02}:00") for hour in range(3)] for day in (1, 2, 3)}
    harness.write_events("today.csv", [*days[1], *days[2], ("", "no user", 1, make_date(1))])
    assert loader.load_files() == [(7, 6, 0)] and loader.load_files() == []
    (harness.events / "old archive").mkdir()
    (harness.events / "old archive/1.csv.gz").write_bytes(gzip.compress((harness.events / "today.csv").read_bytes()))
    harness.write_events("today.csv", [days[2][0], days[2][2], *days[3]])
    assert loader.load_files() == [(12, 3, 9)]
    assert read_ledger(loader.store).loads[-1].withdrawn_counts == {"overwritten": 1}
    assert loader.count_items() == {"day 1": 3, "day 2": 2, "day 3": 3}
    assert len(loader.store.lookup_rows("rejects")) == 1
    retraction = retract_path(loader.store, str(harness.events / "old archive"), make_date(10))
    assert retraction.withdrawn_counts == {"retracted": 3} and loader.count_items() == {"day 2": 2, "day 3": 3}


def test_ambiguous_change_of_one_source_commits_no_source(spark, harness):
    paths = [harness.events / "a.csv", harness.events / "b.csv"]
    loader = LoadingHarness(spark, harness.root, *({"path": str(path)} for path in paths))
    for path in paths:
        harness.write_events(path.name, [("u", path.stem)], "user,item")
    assert loader.load_files(day=3) == [(1, 1, 0)] * 2 and len(loader.store.list_directory("ledger")) == 1
    harness.write_events("a.csv", [("u", "a"), ("u", "appended")], "user,item")
    harness.write_events("b.csv", [("u", "unrelated")], "user,item")
    with pytest.raises(InputError, match="b.csv or add to them"):
        loader.load_files()
    assert loader.count_items() == {"a": 1, "b": 1}
    assert loader.count_items(day=2) == {}  # events without times belong to the date of their load


def test_preview_writes_nothing_and_keeps_other_data_separate(harness, loader):
    harness.write_events("1.csv", [("u", "loaded", 1, make_date(1))])
    loader.load_files()
    files_before = list_files(harness.root)
    (harness.events / "1.csv").unlink()
    harness.write_events("2.csv", [("u", "new", 1, make_date(2))])
    (other_path := harness.directory / "other.csv").write_text("user,item\nu,other\n")
    for source, expected in (
        (loader.sources[0], {"loaded": 1, "new": 1}),
        (Source(path=str(other_path)), {"other": 1}),
    ):
        assert count_items(preview_events(loader.store, [source], Events(), make_run_date(10)).events) == expected
    assert list_files(harness.root) == files_before


def test_delta_source_counts_once_through_optimize_update_and_overwrite(spark, harness):
    path = harness.directory / "table"
    loader = LoadingHarness(spark, harness.root, {"path": str(path), "keep_overwritten": True})

    def write_rows(mode, rows):
        spark.sql(f"FROM VALUES {rows} AS t(user, item, type)").coalesce(1).write.save(str(path), "delta", mode, "type")

    write_rows("append", "(1, 1, 'long play'), (1, 1, 'skip')")
    write_rows("append", "(1, 1, 'long play')")
    assert loader.load_files() == [(3, 3, 0)]
    spark.sql(f"OPTIMIZE delta.`{path}`")
    spark.sql(f"UPDATE delta.`{path}` SET item = 2 WHERE type = 'skip'")
    assert loader.load_files() == [(3, 1, 2)] and loader.count_items() == {1: 2, 2: 1}
    write_rows("overwrite", "(1, 3, 'skip')")
    assert loader.load_files() == [(1, 1, 0)] and loader.count_items() == {1: 2, 2: 1, 3: 1}
