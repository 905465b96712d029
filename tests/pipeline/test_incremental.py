"""A release that adds events to its parent's pairs has the interactions of one that reads all events."""

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F

from cfspark.config import build_config
from cfspark.config.run_date import get_end_of_day
from cfspark.data.dataset import build_interactions
from cfspark.pipeline.stored_model import read_events
from cfspark.schemas.releases import LivePointer
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore
from tests.support import make_daily_events, make_date

SETTING_CHANGES = {
    "weights": {"events.weights.event": 2},
    "window": {"events.window_days": 2},
    "scaling": {"events.scaling": "linear"},
}
# Whether the release after each change may reuse its parent's pairs. A window prevents that in every later release.
CHANGES = {
    "late file": True,
    "scaling": True,
    "erasure": True,
    "retraction": False,
    "overwrite": False,
    "weights": False,
}


def apply_change(harness, change, day):
    harness.settings |= SETTING_CHANGES.get(change, {})
    if change == "late file":
        rows = [(f"u{user}", "i0", 1, f"{make_date(day + offset)} 01:00:00") for user in range(9) for offset in (-9, 1)]
        harness.write_events("late.csv", rows)
    elif change == "erasure":
        harness("erase", "u3")
    elif change == "retraction":
        harness("retract", harness.events / f"{make_date(1)}.csv")
    elif change == "overwrite":
        rows = make_daily_events(make_date(day - 1))
        harness.write_events(f"{make_date(day - 1)}.csv", [(*rows[0][:2], 5, rows[0][3]), *rows[1:]])


@pytest.mark.parametrize(
    "seed",
    [pytest.param(0, marks=pytest.mark.integration), *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))],
)
def test_every_release_has_the_interactions_of_all_its_events(spark, harness, seed):
    random = np.random.default_rng(seed)
    harness.settings |= {"events.half_life_days": 3, "lists.exclude.event": 2, "compute.blocks": 1 + seed}
    store = TableStore(str(harness.root), lambda: spark)
    releases = ReleaseStore(store)
    for day, change in enumerate([None, *random.permutation(list(CHANGES)), "window"], 1):
        apply_change(harness, change, day)
        harness.write_daily_events(day)
        output = harness.run_pipeline(day, command="ingest")
        assert ("adding the newer events" in output) == CHANGES.get(change, False), change
        release = releases.list_releases()[-1]
        releases.set_live_release(releases.read_live_pointer(), LivePointer(release_id=release.id))

        until = get_end_of_day(release.day, "UTC")
        expected = build_interactions(read_events(store, release), build_config(release.config), until)
        stored = store.read_table("interactions").where(F.col("release_id") == release.id).select(*expected.columns)
        frames = (frame.toArrow().to_pandas().set_index(["user", "item"]).sort_index() for frame in (stored, expected))
        actual_frame, expected_frame = frames
        np.testing.assert_allclose(actual_frame.pop("decayed_count"), expected_frame.pop("decayed_count"), rtol=1e-6)
        pd.testing.assert_frame_equal(actual_frame, expected_frame, check_exact=True)
