"""Item attributes, user attributes, friends and temporal biases, through the command line."""

import pandas as pd
import pytest

from cfspark import InputError, Reader
from tests.models.test_temporal import make_ratings
from tests.support import group_lists, make_date

pytestmark = pytest.mark.integration


def get_cluster(entity_id):
    return int(entity_id[1:]) % 3


@pytest.fixture
def hybrid_harness(harness):
    """Users from u40 on and items from i30 on have no events. u41 has only friends, and u42 only an attribute."""
    harness.write_daily_events(1, 2, 3)
    colours = "Red", "Green", "Blue"
    files = {
        "items": ["sku,Title", *(f"i{item},{colours[item % 3]} mug no. {item}" for item in range(33))],
        "users": ["Customer ID;Age band", *(f"u{user};{20 + user % 3}.0" for user in [*range(40), 42])],
        "friends": ["userID\tfriendID", *(f"u{user}\tu{user + 3}" for user in range(39) if user != 37), "u41\tu5"],
    }
    for name, lines in files.items():
        (harness.directory / f"{name}.csv").write_text("\n".join(lines))
        harness.settings[f"{name}.path"] = str(harness.directory / f"{name}.csv")
    harness.settings |= {"items.attributes": ["Title"], "users.attributes": ["Age band"], "lists.n": 2}
    return harness


def test_side_files_give_lists_and_are_erased(hybrid_harness):
    harness, export = hybrid_harness, hybrid_harness.directory / "export"
    harness.settings["compute.blocks"] = 2
    summary = harness.run_pipeline(3)
    assert "3 of 33 ids in [items], 1 of 41 ids in [users], 1 of 41 ids in [friends]" in summary
    assert "40 users, 30 items" in summary and "item_attribute_weight" in summary and "social_reg" in summary
    lists = harness.read_lists()
    assert {user: set(map(get_cluster, lists[user])) for user in ("u41", "u42")} == {"u41": {2}, "u42": {0}}
    assert "default list" not in harness("show", "u41")
    assert get_cluster(group_lists(harness.read_table("neighbours"), "item", "neighbour")["i31"][0]) == 1

    harness("export", export)
    reader = Reader(export)
    assert [row["item"] for row in reader.recommend("new", attributes={"age band": 20})] == lists["u42"]
    assert reader.recommend("new", attributes={"Age band": "99"})[0]["source"] == "popular"
    with pytest.raises(InputError, match="users.attributes 'age'"):
        reader.recommend("new", attributes={"age": 20})

    harness("erase", "u5")
    assert not (harness.read_table("friends") == "u5").any(axis=None)
    harness.write_daily_events(4)
    harness("fold-in", harness.directory / "fold-in", "--date", make_date(4))
    assert pd.read_parquet(harness.directory / "fold-in/user_factors")["id"].nunique() == 39
    del harness.settings["compute.blocks"]
    harness.run_pipeline(4)
    for table in ("friends", "user_attributes", "recommendations"):
        assert "u5" not in set(harness.read_table(table).filter(["user", "friend"]).to_numpy().ravel())


def test_sweep_varies_the_side_coefficients(hybrid_harness):
    harness = hybrid_harness
    harness.write_events("late.csv", [(f"u{user}", f"i{30 + user % 3}", 1, "2024-03-03 13:00") for user in range(40)])
    harness.settings["evaluation.test_days"] = 1
    output = harness.run_pipeline(3, "--set", 'sweep.grid={"model.social_reg" = [0.1, 1]}', command="sweep")
    assert "social_reg=0.1" in output and "1 of 41 ids in [friends]" in output
    rows = [line.split() for line in output.splitlines()]
    reaches_cold_items = {row[0]: float(row[5]) > 0 for row in rows if row[1:2] == ["cold_items"]}
    assert reaches_cold_items == {"model": True, "popularity": False, "trending": False, "neighbours": False}


def test_predict_reads_the_time_of_each_pair(harness):
    make_ratings(1)[0].to_parquet(harness.events / "ratings.parquet")
    harness.settings |= {"events.kind": "ratings", "lists.ranking": "factors", "model.temporal_biases": True}
    assert "with temporal biases" in harness("run", harness.events)
    pairs_path = harness.directory / "pairs.csv"
    pairs_path.write_text(
        "user,item,date\n" + "".join(f"{user},0,25/0{month}/2024\n" for user in range(200) for month in (2, 9))
    )
    harness("predict", harness.directory / "output", "--pairs", pairs_path)
    early, late = pd.read_parquet(harness.directory / "output/predictions").groupby("time")["prediction"].mean()
    assert late > early + 0.2
    harness("erase", "7")
    assert set(harness.read_table("user_drifts")["user"]) == set(range(200)) - {7}
