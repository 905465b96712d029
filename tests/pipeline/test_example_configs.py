"""The configs in conf/, on the files that they name."""

import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
from deltalake import DeltaTable

from cfspark import cli
from tests.support import PROJECT, group_lists, make_daily_events, make_date

pytestmark = pytest.mark.integration

EVENTS = pd.DataFrame(
    make_daily_events(make_date(1)) + make_daily_events(make_date(2)), columns=["user", "item", "value", "time"]
)
ITEMS = pd.DataFrame(
    {"id": [f"i{index}" for index in range(31)], "title": "Title", "group": [index % 3 for index in range(31)]}
)


@pytest.fixture(autouse=True)
def working_directory(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(PROJECT / "conf", "conf")
    for name in ("orders", "views", "listening"):
        Path("data", name).mkdir(parents=True)


def run_command(*arguments):
    assert cli.main([*arguments, "--date", "2024-03-02", "--set", "tracking.enabled=false"]) == 0


def read_table(name):
    return DeltaTable(f"cfspark-data/{name}").to_pyarrow_table(engine="datafusion").to_pandas()


def test_shop_config_excludes_purchases_but_not_views():
    orders, views = EVENTS[:80], EVENTS[80:]
    orders.set_axis(["customer_id", "sku", "quantity", "ordered_at"], axis=1).to_csv("data/orders/1.csv", index=False)
    views.drop(columns="value").set_axis(["customer_id", "sku", "viewed_at"], axis=1).to_parquet("data/views/1.parquet")
    ITEMS.set_axis(["sku", "title", "category"], axis=1).assign(in_stock=range(31)).to_csv(
        "data/products.csv", index=False
    )
    run_command("run", "--config", "conf/shop.toml")
    lists = read_table("recommendations")
    assert lists.merge(orders).empty and not lists.merge(views).empty
    assert "i0" not in set(lists["item"]) and "i30" in set(lists["item"])
    assert group_lists(read_table("neighbours"), "item", "support")["i30"][0] == 0
    repeats = read_table("placement_user_lists").query("placement == 'buy_again'")[["user", "item"]]
    assert set(map(tuple, repeats.values)) == {(row.user, row.item) for row in orders.itertuples() if row.item != "i0"}


def test_music_config_applies_its_weights_cap_and_exclusions():
    end_milliseconds = 1709424000000  # the end of the run's date
    rows = [(row.user, row.item, "play", 0) for row in EVENTS.itertuples()]
    rows += [("x", "i0", "play", 0)] * 300 + [("x", "i3", "like", 60), ("x", "i6", "skip", 60), ("x", "i9", "play", 60)]
    events = [
        {
            "event_id": index,
            "user_id": user,
            "track": {"id": item},
            "ts": end_milliseconds - 1 - days * 86_400_000,
            "action": action,
        }
        for index, (user, item, action, days) in enumerate(rows)
    ]
    Path("data/listening/1.jsonl").write_text("\n".join(map(json.dumps, events + events[-1:])))
    ITEMS.set_axis(["track_id", "title", "artist"], axis=1).to_csv("data/tracks.csv", index=False)
    run_command("run", "--config", "conf/music.toml")
    interactions = read_table("interactions").query("user == 'x'").set_index("item")
    expected = {"i0": math.log(201), "i3": math.log(4) / 2, "i6": math.nan, "i9": math.log(2) / 2}
    assert interactions["value"].to_dict() == pytest.approx(expected, nan_ok=True)
    assert interactions["hidden"].to_dict() == {"i0": True, "i3": True, "i6": True, "i9": False}
    lists = read_table("recommendations")
    assert lists.groupby(["user", lists["item"].str[1:].astype(int) % 3]).size().max() == 2
    assert lists["because"].map(len).max() == 2
    placements = group_lists(read_table("placement_user_lists").query("user == 'x'"), "placement")
    assert placements["play_again"][0] == "i0" and "i6" not in placements["play_again"]
    assert not set(placements["discover"]) & set(expected)


def test_ratings_config_predicts_held_out_ratings():
    rows = [
        (user, item, 5 if user % 3 == item % 3 else 1)
        for user in range(40)
        for item in range(30)
        if user > 0 or item > 1
    ]
    pd.DataFrame(rows, columns=["user_id", "movie_id", "rating"]).to_csv("data/ratings.csv", index=False)
    run_command("run", "--config", "conf/ratings.toml")
    Path("pairs.csv").write_text("user,item\n0,0\n0,1\n")
    for arguments in ([], ["--set", "knn.between=users"]):
        run_command("predict", "--config", "conf/ratings.toml", "--pairs", "pairs.csv", "out", *arguments)
        assert list(pd.read_parquet("out/predictions").sort_values("item")["prediction"]) == pytest.approx(
            [5, 1], abs=1.2
        )
    run_command("similar", "--config", "conf/ratings.toml", "--of", "users", "similar")
    nearest = pd.read_parquet("similar/similar_users").query("rank == 1").astype({"id": int, "neighbour": int})
    assert len(nearest) == 40 and (nearest["id"] % 3 == nearest["neighbour"] % 3).all()
