"""Whole runs through the command line."""

import csv
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable

from cfspark import Reader
from cfspark.schemas.tables import TABLES
from tests.support import group_lists, make_daily_events, make_date

UNUSUAL_CLUSTER_DEFAULTS = {
    "spark.databricks.delta.autoCompact.enabled": "true",
    "spark.databricks.delta.autoCompact.minNumFiles": "1",
    "spark.databricks.delta.properties.defaults.enableDeletionVectors": "true",
    "spark.databricks.delta.properties.defaults.enableChangeDataFeed": "true",
    "spark.sql.execution.arrow.useLargeVarTypes": "true",
    "spark.sql.session.timeZone": "Asia/Tokyo",
}
SPECIAL_IDS = ["=1+1", "O'Brien; --", 'a/"b"', "<script>", "a\x1b[31m", "back\\"]


@pytest.fixture
def unusual_session(spark):
    previous_settings = spark.conf.getAll
    for key, value in UNUSUAL_CLUSTER_DEFAULTS.items():
        spark.conf.set(key, value)
    yield spark
    for key in UNUSUAL_CLUSTER_DEFAULTS:
        spark.conf.unset(key)
        if key in previous_settings:
            spark.conf.set(key, previous_settings[key])


def read_export_table(directory, read_file):
    return pd.concat(map(read_file, directory.glob("part-*")))


def test_run_and_export_do_not_depend_on_cluster_defaults(harness, unusual_session):
    harness.settings |= {"timezone": "America/Bogota", "compute.blocks": 2, "lists.blocked": ["i0"]}
    harness.write_daily_events(1, 2)
    rejected_rows = [("", "i1", 1, make_date(1)), ("u1", "i1", "NaN", make_date(1))]
    boundary_rows = [("u1", "i2", 1, "2024-03-02T23:30:00-05:00"), ("u1", "next day", 1, "2024-03-03 00:30")]
    harness.write_events("other.csv", [*rejected_rows, *boundary_rows, ("returner", "i1", -1, make_date(1))])
    summary = harness.run_pipeline(2)
    assert "165 read = 163 kept + 0 duplicate + 2 rejected (1 bad value, 1 no user)" in summary
    assert "5 passed, 6 skipped" in summary
    assert sorted(harness.read_table("rejects")["reason"]) == ["bad value", "no user"]
    assert {key: unusual_session.conf.get(key) for key in UNUSUAL_CLUSTER_DEFAULTS} == UNUSUAL_CLUSTER_DEFAULTS
    for table in TABLES.keys() - {"erased"}:
        assert not (harness.root / table).exists() or not DeltaTable(harness.root / table).protocol().reader_features

    expected_counts = Counter(row[:2] for day in (1, 2) for row in make_daily_events(make_date(day)))
    expected_counts["u1", "i2"] += 1
    interactions, lists = harness.read_table("interactions"), harness.read_table("recommendations")
    counts = {
        (row.user, row.item): round(np.expm1(row.value)) for row in interactions.dropna(subset="value").itertuples()
    }
    assert counts == expected_counts
    assert group_lists(lists, value="rank") == dict.fromkeys(interactions["user"], [1, 2, 3])
    assert lists.merge(interactions, on=["user", "item"]).empty and harness.get_status()["recommend"]["rows"] == 123
    assert set(lists[lists["source"] == "popular"]["user"]) == {"returner"}
    assert "i0" not in {
        *lists["item"],
        *harness.read_table("neighbours")["neighbour"],
        *harness.read_table("popular")["item"],
    }
    assert group_lists(lists)["u7"][0] in harness("show", "u7")
    assert "default list" in harness("show", "nobody") and "Like i3" in harness("show", "--item", "i3")

    export = harness.directory / "export"
    for file_format, read_file in (
        ("jsonl", lambda path: pd.read_json(path, lines=True)),
        ("parquet", pd.read_parquet),
    ):
        harness("export", export, "--format", file_format)
        assert group_lists(read_export_table(export / "recommendations", read_file)) == group_lists(lists)
    assert [row["item"] for row in Reader(export).recommend("u7")] == group_lists(lists)["u7"]
    assert "other data" in harness("export", harness.root, expected_exit_code=2)
    assert "lies in a source" in harness("export", harness.events / "export", expected_exit_code=2)
    assert "older than" in harness("export", export, "--date", make_date(3), expected_exit_code=3)

    release_id = harness.get_live_release_id()
    (empty := harness.directory / "empty.csv").write_text("user,item\n")
    (mostly_bad := harness.directory / "bad.csv").write_text("user,item,value\na,b,x\nc,d,y\ne,f,1\n")
    for path, message in (
        (empty, "is empty"),
        (harness.directory / "missing", "Cannot open"),
        (mostly_bad, "2 of 3 rows"),
    ):
        assert message in harness("run", path, expected_exit_code=2)
    assert release_id in harness.run_pipeline(2) and harness.get_live_release_id() == release_id


def test_special_characters_in_ids_stay_text(harness):
    with (harness.events / "events.csv").open("w") as file:
        rows = [(user, item) for index, user in enumerate(SPECIAL_IDS) for item in SPECIAL_IDS[: index + 1]]
        csv.writer(file).writerows([("user", "item"), *rows])
    harness.run_pipeline(1, "--set", f"lists.blocked={json.dumps(SPECIAL_IDS[1:3])}")
    assert set(harness.read_lists()[SPECIAL_IDS[0]]) == set(SPECIAL_IDS[3:])
    for user in SPECIAL_IDS:
        output = harness("show", user)
        assert "\x1b" not in output and "\\x1b[31m" in output and "no history" not in output
    harness("export", harness.directory / "export", "--format", "csv")
    exported_items = read_export_table(harness.directory / "export/catalogue", pd.read_csv)["item"]
    assert set(exported_items) == {"'=1+1", *SPECIAL_IDS[1:]}
    harness("report", "--output", harness.directory / "report.html")
    page = (harness.directory / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page
