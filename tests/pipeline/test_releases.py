"""Refusal, repair, backfill, rollback, retention and erasure."""

import os
import stat
import time

import pyarrow.parquet as pq
import pytest

from cfspark.errors import CfsparkError
from cfspark.schemas.releases import LivePointer
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore
from tests.support import make_daily_events, make_date


def list_releases(harness):
    return ReleaseStore(TableStore(str(harness.root), None)).list_releases()


def find_directories_containing(root, text):
    directories = set()
    for path in filter(os.path.isfile, root.rglob("*")):
        decoded = str(pq.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else b""
        if text.encode() in path.read_bytes() + decoded:
            directories.add(path.relative_to(root).parts[0])
    return directories


@pytest.mark.integration
def test_swapped_day_is_refused_and_its_repair_passes_even_after_it_was_forced(harness):
    harness.write_daily_events(1, 2, 3)
    harness.run_pipeline(3)
    good_id = harness.get_live_release_id()
    harness.write_events(f"{make_date(4)}.csv", make_daily_events(make_date(4)), header="item,user,value,time")
    assert "swapped ids" in harness.run_pipeline(4, expected_exit_code=3)
    assert harness.get_live_release_id() == good_id and harness.get_status()["latest_attempt"]["date"] == "2024-03-04"
    harness("publish", "--force", "a mistake")
    status = harness.get_status()
    assert (status["publish"]["override"], status["rollback_target"], status["train"]["warm_start_from"]) == (
        "a mistake",
        good_id,
        good_id,
    )
    assert "FAILED" in harness("status")

    harness.write_daily_events(4)
    assert "80 earlier events stopped counting (80 overwritten)" in harness.run_pipeline(4)
    assert len(harness.read_lists()) == 40

    harness("rollback")
    assert "was rolled back" in harness.run_pipeline(4, expected_exit_code=3)
    harness("rollback")
    assert "no earlier release" in harness("rollback", expected_exit_code=2)
    assert harness.get_live_release_id() == good_id


@pytest.mark.integration
def test_backfill_sees_no_later_events_and_maintenance_keeps_the_live_release(harness):
    harness.settings |= {"keep_releases": 2}
    harness.write_daily_events(1, 2, 3)
    harness.write_events("wrong.csv", [("u1", "wrong", 1, make_date(3))])
    harness.run_pipeline(3)
    live_id = harness.get_live_release_id()
    assert "Retracted 1 file(s) with 1 event(s)" in harness("retract", harness.events / "wrong.csv")
    harness.run_pipeline(1, command="ingest")
    assert "backfill" in harness.run_pipeline(2)
    unfinished, backfill = list_releases(harness)[1:]
    assert harness.get_live_release_id() == live_id and backfill.parent_id is None
    pairs = harness.read_table("interactions", backfill.id)[["user", "item"]].itertuples(index=False)
    assert set(map(tuple, pairs)) == {row[:2] for day in (1, 2) for row in make_daily_events(make_date(day))}

    harness.run_pipeline(2, "--set", "lists.n=2", command="ingest")
    assert "Dropped 1" in harness("maintain", "--retain-hours", 0)
    assert not any((harness.root / f"interactions/release_id={unfinished.id}").glob("*.parquet"))
    assert len(harness.read_table("recommendations")) == 120 and len(harness.read_table("events")) == 240


def test_live_pointer_moves_only_from_the_expected_row(spark, harness):
    releases = ReleaseStore(TableStore(str(harness.root), lambda: spark))
    first = LivePointer(release_id="a")
    releases.set_live_release(None, first)
    releases.set_live_release(first, LivePointer(release_id="b"))
    for stale_pointer in (None, first):
        with pytest.raises(CfsparkError, match="another run set the live release to b"):
            releases.set_live_release(stale_pointer, LivePointer(release_id="c"))


@pytest.mark.integration
def test_erasure_of_an_old_root_leaves_no_trace_and_keeps_the_user_out(spark, harness):
    user = "u-erase-7731"
    harness.settings |= {"tracking.enabled": True}
    rows = [(user, "i1", 1, make_date(1)), (user, "i2", "bad", make_date(1)), ("shifted", user, "i2", 1)]
    harness.write_events("user.csv", rows)
    harness.write_daily_events(1)
    harness.run_pipeline(1)
    assert find_directories_containing(harness.root, user) == {
        "events",
        "rejects",
        "interactions",
        "user_factors",
        "recommendations",
    }
    # Delta deletes commits that are over 30 days old when it writes a checkpoint.
    events_log = harness.root / "events/_delta_log"
    for interval in (1, 2):
        for path in events_log.iterdir():
            os.utime(path, (time.time() - 40 * 86400,) * 2)
        spark.sql(
            f"ALTER TABLE delta.`{events_log.parent}` SET TBLPROPERTIES ('delta.checkpointInterval' = {interval})"
        )
    assert not (events_log / f"{0:020}.json").exists()
    (harness.root / "events/part-of-a-killed-write.json").write_text(user)

    output = harness("erase", user, "nobody")
    assert '"users": 2' in output and '"users_without_events": 1' in output and '"recommendations": 3' in output
    assert find_directories_containing(harness.root, user) == set()
    assert stat.S_IMODE((harness.root / "erasure/key.json").stat().st_mode) == 0o600
    plans = spark._jsparkSession.sharedState().statusStore().executionsList().iterator()
    key = (harness.root / "erasure/key.json").read_text().split('"')[3]
    while plans.hasNext():
        plan = plans.next().physicalPlanDescription()
        assert user not in plan and key not in plan

    harness.write_events("user.csv", [*rows, ("u1", "i1", 1, make_date(1))])
    assert "2 erased user" in harness.run_pipeline(1, command="ingest")
    assert (
        find_directories_containing(harness.root, user) == set() and len(harness.read_table("recommendations")) == 120
    )
