"""The documented outcome of each way to change a source, without Spark."""

from collections import Counter

import pytest

from cfspark.errors import InputError
from tests.ingest.memory_source import DIRECTORY, MemorySource, Row

DAY = 1000


def make_rows(day, count=30, prefix="u", has_times=True):
    return [Row(f"{prefix}{index}", f"i{day}", 1.0, day * DAY + index if has_times else None) for index in range(count)]


def load_versions(*versions, names=None, **source_settings):
    """Write each version over the previous one, and load it. Returns the source and the last load."""
    source = MemorySource(**source_settings)
    for index, rows in enumerate(versions):
        source.files.clear()
        source.write_file(names[index] if names else "events.csv", rows)
        load = source.load_files()
    return source, load


@pytest.mark.parametrize("names", [None, ["part-a.csv", "part-b.csv", "part-c.csv"]])
def test_overwriting_with_a_new_day_keeps_history(names):
    source, load = load_versions(make_rows(1), make_rows(2), make_rows(3), names=names)
    assert source.count_events() == Counter(make_rows(1) + make_rows(2) + make_rows(3)) and not load.withdrawn_counts


def test_overwriting_with_an_empty_file_keeps_history():
    source, _ = load_versions(make_rows(1), [], make_rows(1) + make_rows(2))
    assert source.count_events() == Counter(make_rows(1) + make_rows(2))


@pytest.mark.parametrize(
    ("correction", "withdrawn_count"),
    [
        ([row._replace(user=row.item, item=row.user) for row in make_rows(1)], 30),
        ([row._replace(value=2.0) if row.user == "u3" else row for row in make_rows(1)], 1),
        ([row for row in make_rows(1) if row.user != "u3"], 1),
        (make_rows(1, count=35, prefix="other"), 30),
    ],
    ids=["swapped columns", "changed value", "deleted row", "another delivery of the day"],
)
def test_correction_replaces_its_period_and_reports_withdrawn_events(correction, withdrawn_count):
    source, load = load_versions(make_rows(1), correction)
    assert source.count_events() == Counter(correction)
    assert load.withdrawn_counts == {"overwritten": withdrawn_count}


def test_restoring_an_older_version_undoes_a_correction():
    source, _ = load_versions(make_rows(1), [row._replace(value=2.0) for row in make_rows(1)], make_rows(1))
    assert source.count_events() == Counter(make_rows(1))


AMBIGUOUS_OVERWRITES = {
    "no times": (make_rows(1, has_times=False), make_rows(2, has_times=False)),
    "one date": ([Row(f"u{index}", "a", 1.0, DAY) for index in range(30)], [Row("v", "b", 1.0, DAY)] * 30),
    "only two late events": (make_rows(1), [Row("v", "b", 1.0, DAY + 1), Row("w", "b", 1.0, DAY + 28)]),
}


@pytest.mark.parametrize(("first", "second"), AMBIGUOUS_OVERWRITES.values(), ids=AMBIGUOUS_OVERWRITES)
def test_ambiguous_overwrite_loads_nothing_and_both_remedies_work(first, second):
    for keep_overwritten, expected in ((True, first + second), (False, second)):
        source, _ = load_versions(first)
        source.write_file("events.csv", second)
        with pytest.raises(InputError, match=f"keep_overwritten.*cfspark retract {DIRECTORY}/events.csv"):
            source.load_files()
        assert source.count_events() == Counter(first)
        if keep_overwritten:
            source.source = source.source.copy_with(keep_overwritten=True)
        else:
            source.retract_path("events.csv")
        source.load_files()
        assert source.count_events() == Counter(expected)


def test_files_with_equal_size_head_and_tail_both_count():
    first = make_rows(1, count=60)
    second = first[:10] + make_rows(1, count=50, prefix="v")[10:] + first[50:]
    source = MemorySource()
    for name, rows in (("a.csv", first), ("b.csv", second)):
        source.write_file(name, rows)
        source.load_files()
    assert source.count_events().total() >= 110 and set(source.count_events()) == {*first, *second}


def test_rolling_exports_under_dated_names_count_once():
    source = MemorySource()
    for day in (1, 2, 3):
        source.write_file(f"export-{day}.csv", make_rows(day) + make_rows(day + 1) + make_rows(day + 2))
    source.load_files()
    source.write_file("export-4.csv", make_rows(4) + make_rows(5) + make_rows(6))
    assert source.load_files().kept_count == 30
    assert source.count_events() == Counter(row for day in range(1, 7) for row in make_rows(day))


def test_correction_under_a_new_name_replaces_the_deleted_file():
    correction = [row._replace(value=2.0) for row in make_rows(1)]
    source, load = load_versions(make_rows(1), correction, names=["day.csv", "day-fixed.csv"])
    assert source.count_events() == Counter(correction)
    assert load.withdrawn_counts == {"corrected by another file": 30}


def test_a_few_identical_rows_in_two_files_are_repeats():
    source = MemorySource()
    source.write_file("a.csv", [Row("u", "a")])
    source.write_file("b.csv", [Row("u", "a"), Row("u", "b")])
    source.load_files()
    assert source.count_events() == {Row("u", "a"): 2, Row("u", "b"): 1}


def test_equal_files_in_two_partitions_both_count():
    source = MemorySource()
    for name in ("store=1/events.csv", "store=2/events.csv", "backup/store=2/events.csv"):
        source.write_file(name, make_rows(1))
    source.load_files()
    assert source.count_events() == Counter(make_rows(1) * 2)


def test_changed_source_settings_replace_each_file_once():
    source = MemorySource()
    for name in ("a.csv", "copy.csv"):
        source.write_file(name, make_rows(1))
    source.load_files()
    source.source = source.source.copy_with(item="sku")
    reparsed = [row._replace(item="sku") for row in make_rows(1)]
    source.files = {name: (version, reparsed) for name, (version, _) in source.files.items()}
    assert source.load_files().withdrawn_counts == {"read again with new settings": 30}
    assert source.count_events() == Counter(reparsed)


@pytest.mark.parametrize("keep_overwritten", [False, True])
def test_row_edits_of_a_delta_table_replace_the_removed_files_exactly(keep_overwritten):
    source = MemorySource(keep_overwritten=keep_overwritten)
    source.listing_options = {"is_delta": True}
    for name in ("part-1", "part-2"):
        source.write_file(name, [Row("u", "a")])
        source.load_files()
    source.listing_options["has_only_row_edits"] = True
    source.files.clear()
    source.write_file("part-3", [Row("u", "a"), Row("u", "b")])
    assert source.load_files().withdrawn_counts == {"updated or deleted in the source table": 1}
    assert source.count_events() == {Row("u", "a"): 1, Row("u", "b"): 1}


def test_retracted_file_stays_out_when_moved_and_returns_when_changed():
    source, _ = load_versions(make_rows(1), make_rows(2))
    source.retract_path("events.csv")
    assert source.load_files() is None and source.count_events() == Counter(make_rows(1))
    source.move_file("events.csv", "archive/events.csv.gz")
    source.load_files()
    assert source.count_events() == Counter(make_rows(1))
    source.write_file("archive/events.csv.gz", make_rows(3))
    source.load_files()
    assert source.count_events() == Counter(make_rows(1) + make_rows(3))


def test_retracting_one_copy_keeps_the_other():
    source = MemorySource()
    for name in ("a.csv", "b.csv"):
        source.write_file(name, make_rows(1))
    source.load_files()
    for name, expected in (("a.csv", make_rows(1)), ("b.csv", [])):
        source.retract_path(name)
        assert source.count_events() == Counter(expected)
    with pytest.raises(InputError, match="No loaded file is at or under /events/c.csv"):
        source.retract_path("c.csv")
