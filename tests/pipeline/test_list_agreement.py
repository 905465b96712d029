"""The pipeline, the library, `fold-in`, `Reader` and the MLflow model give one list for one history."""

from datetime import timedelta

import pandas as pd
import pytest
from mlflow.pyfunc import load_model
from pyspark.sql import functions as F

import cfspark as cf
from cfspark.pyfunc import save_model
from tests.ranking.support import DAY_COUNT, END_TIME, ITEM_COUNT, make_trending_events
from tests.support import group_lists, make_date

EVENTS = make_trending_events().to_pandas()
ITEMS = pd.DataFrame({"item": range(ITEM_COUNT), "group": [f"g{item % 7}" for item in range(ITEM_COUNT)]})
USERS = range(8)
COPY_OFFSET = 1000  # a user's history is loaded again under this much higher an id, for `fold-in`
RULES = {"lists.n": 10, "lists.max_per_group": 2, "lists.exclude": {"view": "none", "buy": 30}, "lists.blocked": ["3"]}
EVENT_SETTINGS = {"events.weights": {"buy": 3}, "events.half_life_days": 30}


def configure_harness(harness, settings):
    ITEMS.to_csv(harness.directory / "items.csv", index=False)
    harness.settings = {"tracking.enabled": False}
    settings = settings | {
        "model.rank": 8,
        "items.path": str(harness.directory / "items.csv"),
        "items.id": "item",
        "items.group": "group",
    }
    for key, value in settings.items():
        if isinstance(value, dict):
            harness.settings |= {f"{key}.{name}": entry for name, entry in value.items()}
        else:
            harness.settings[key] = value
    return cf.Config().override(settings)


def fold_in_copies(harness, *arguments):
    histories = EVENTS[EVENTS["user"].isin(USERS)]
    histories.assign(user=histories["user"] + COPY_OFFSET).to_parquet(harness.events / "copies.parquet", index=False)
    harness("fold-in", harness.directory / "folded", "--date", make_date(DAY_COUNT), *arguments)
    rows = pd.read_parquet(harness.directory / "folded/recommendations")
    return rows.assign(user=rows["user"] - COPY_OFFSET)


@pytest.mark.parametrize(
    ("blend", "source"), [(0.4, "blend"), pytest.param(0, "ranker", marks=pytest.mark.integration)]
)
def test_every_entry_point_gives_the_same_list(spark, harness, blend, source):
    config = configure_harness(harness, RULES | EVENT_SETTINGS | {"lists.blend": blend, "lists.explain": 2})
    EVENTS.to_parquet(harness.events / "events.parquet", index=False)
    harness.run_pipeline(DAY_COUNT)
    rows = harness.read_table("recommendations")
    rows = rows[rows["user"].isin(USERS)]
    expected = group_lists(rows)
    assert source in set(rows["source"]) and len(rows) == 10 * len(USERS)
    assert rows.groupby(["user", rows["item"] % 7]).size().max() == 2 and 3 not in set(rows["item"])
    own_events = rows.merge(EVENTS, on=["user", "item"])
    assert len(own_events) and (own_events[own_events["type"] == "buy"]["time"] < END_TIME - timedelta(30)).all()

    events, items = spark.createDataFrame(EVENTS).coalesce(1), spark.createDataFrame(ITEMS).coalesce(1)
    models = cf.fit_models(events, config, items=items, until=END_TIME)
    users = spark.range(len(USERS)).select(F.col("id").alias("user"))
    assert group_lists(models.recommend(users)) == expected
    if blend:
        interactions = cf.strengths(events, config.events, config.lists, END_TIME)
        lists = cf.recommend(
            interactions, models.factors, config.lists, neighbours=models.neighbours, users=users, items=items
        )
        assert group_lists(lists) == expected
    models.unpersist()

    assert group_lists(fold_in_copies(harness)) == expected

    harness("export", harness.directory / "export")
    save_model(harness.directory / "export", harness.directory / "model")
    reader, model = cf.Reader(harness.directory / "export"), load_model(str(harness.directory / "model"))
    histories = [
        EVENTS[EVENTS["user"] == user].drop(columns="user").astype({"time": str}).to_dict("records") for user in USERS
    ]
    assert {user: [row["item"] for row in reader.recommend(user)] for user in USERS} == expected
    lists = list(map(reader.recommend_from, histories))
    assert model.predict(pd.DataFrame({"items": histories})) == lists
    # Reader's solver rounds differently from Spark's, which can move a feature across one threshold of the ranker.
    equal_count = sum([row["item"] for row in rows] == expected[user] for user, rows in enumerate(lists))
    assert equal_count >= len(USERS) - (0 if blend else 2)
    expected_scores = group_lists(rows, value="score")
    for user, user_rows in enumerate(lists):
        assert [row["score"] for row in user_rows] == pytest.approx(expected_scores[user], abs=0.002 if blend else 0.05)
    popular_items = list(harness.read_table("popular").sort_values("rank")["item"])
    assert [row["item"] for row in reader.recommend_from([])] == popular_items


@pytest.mark.integration
def test_upgrade_to_the_ranker_is_published_and_the_next_release_reuses_it(harness):
    configure_harness(harness, {"lists.n": 5})
    EVENTS.to_parquet(harness.events / "events.parquet", index=False)
    harness.run_pipeline(DAY_COUNT - 1, "--set", "lists.ranking=factors")
    assert set(harness.read_table("recommendations")["source"]) == {"als"}
    harness.run_pipeline(DAY_COUNT - 1)
    fitted = harness.get_status()["train"]["ranking"]
    harness.run_pipeline(DAY_COUNT)
    reused = harness.get_status()["train"]["ranking"]
    assert (fitted["strategy"], fitted["reused"]) == ("ranker", False)
    assert reused == fitted | {"reused": True, "reference_time": "2024-04-30T00:00:00Z"}
    assert set(harness.read_table("recommendations")["source"]) == {"ranker"}

    # `fold-in` applies `--set`, solves new items, and uses the whole history of a user with one new event.
    release_id, stored_lists = harness.get_live_release_id(), group_lists(harness.read_table("recommendations"))
    blocked_item = stored_lists[20][0]
    EVENTS[-1:].assign(user=20, item=5000).to_parquet(harness.events / "new_item.parquet", index=False)
    lists = group_lists(fold_in_copies(harness, "--set", "lists.n=3", "--set", f"lists.blocked=['{blocked_item}']"))
    assert lists[20 - COPY_OFFSET] == stored_lists[20][1:4]
    assert list(pd.read_parquet(harness.directory / "folded/item_factors")["id"]) == [5000]
    assert harness.get_live_release_id() == release_id
