"""One run with every placement kind, markets, rules and a variant: export, `Reader`, `show`, fold-in and erasure."""

import json

import numpy as np
import pandas as pd
import pytest

from cfspark import InputError, Reader
from cfspark.pyfunc import _load_pyfunc
from tests.support import group_lists, make_daily_events, make_date

ITEM_MARKETS = {f"i{item}": ["", "", "GB", "DE|GB", "DE"][item % 5] for item in range(32)}
USER_MARKETS = {f"u{user}": ["GB", "DE", "FR"][user % 3] for user in [*range(1, 40), 90]}  # u0 has none
PLACEMENTS = {
    "discover": {"kind": "for_you", "distinct_from": ["lists", "hot"], "explore": 1, "exclude": {"*": 1}},
    "again": {"kind": "buy_again", "max_per_group": 1},
    "hot": {"kind": "trending", "n": 2},
    "genres": {"kind": "trending", "by_group": True, "max_item_age_days": 30},
    "cart": {"kind": "bought_together"},
    "similar": {"kind": "similar_items", "distinct_from": ["cart"], "blocked_groups": ["b1"]},
    "campaign": {"kind": "audience", "items": ["i2", "i31"], "n": 4},
}
EXPECTED_COLUMNS = {
    "discover": "user item rank score source probability variant",
    "again": "user item rank score source variant",
    "hot": "market item rank score",
    "genres": "market group item rank score",
    "cart": "market item neighbour rank score",
    "similar": "market item neighbour rank score",
    "campaign": "market item user rank score",
}


def get_items(rows, column="item"):
    return [row[column] for row in rows]


def is_in_market(item, market):
    return not ITEM_MARKETS[item] or market in ITEM_MARKETS[item].split("|")


def assert_markets_hold(directory):
    for name in json.loads((directory / "manifest.json").read_text())["tables"]:
        rows = pd.read_parquet(directory / name)
        if "rank" in rows:
            markets = rows["market"] if "market" in rows else rows["user"].map(USER_MARKETS)
            for column in {"item", "neighbour"} & set(rows):
                assert len(rows) and all(map(is_in_market, rows[column], markets, strict=True)), name


@pytest.mark.integration
def test_run_serves_every_placement(harness):
    directory = harness.directory
    items = pd.DataFrame({"id": list(ITEM_MARKETS), "markets": list(ITEM_MARKETS.values())})
    items["genre"] = [f"a{item % 3}|b{item % 4}" for item in range(32)]
    items["released"] = np.where(np.arange(32) < 10, "2020-01-01", "")
    items.to_csv(directory / "items.csv", index=False)
    pd.Series(USER_MARKETS, name="market").to_csv(directory / "users.csv", index_label="id")
    harness.settings |= {f"items.{key}": key for key in ("markets", "released")} | {"items.group": "genre"}
    harness.settings |= {f"{name}.path": str(directory / f"{name}.csv") for name in ("items", "users")}
    for name, options in PLACEMENTS.items():
        harness.settings |= {f"placements.{name}.{key}": value for key, value in options.items() if key != "exclude"}
    harness.settings["placements.discover.exclude.*"] = 1
    harness.settings |= {"variants.bold.share": 0.4, "variants.bold.placements.discover.explore": 2}
    harness.write_daily_events(1, 2)
    harness.run_pipeline(2)
    checks = json.loads((harness.root / f"releases/{harness.get_live_release_id()}/publish.json").read_text())["checks"]
    assert {f"placement {name}" for name in PLACEMENTS} <= {check["name"] for check in checks if check["passed"]}

    assert "Audience of i2" in harness("show", "i2", "--placement", "campaign", "--market", "DE")
    assert "no placement 'crat'" in harness("show", "i2", "--placement", "crat", expected_exit_code=2)

    export = directory / "export"
    harness("export", export)
    tables = {name: pd.read_parquet(export / "placements" / name) for name in PLACEMENTS}
    assert {name: " ".join(rows) for name, rows in tables.items()} == EXPECTED_COLUMNS
    assert_markets_hold(export)
    assert set(tables["genres"]["item"]) <= {f"i{item}" for item in range(10, 30)}
    explored_counts = tables["discover"].groupby(["variant", "user"])["probability"].count()
    assert explored_counts.groupby("variant").max().to_dict() == {"bold": 2, "control": 1}
    assert set(tables["campaign"].groupby(["market", "item"]).size()) == {4}

    reader = Reader(export)
    history = [
        (item, time) for day in (1, 2) for user, item, _, time in make_daily_events(make_date(day)) if user == "u3"
    ]
    events = [{"item": item, "time": time} for item, time in history]
    again = get_items(reader.recommend("u3", placement="again"))
    assert again == group_lists(tables["again"])["u3"] and set(again) <= {item for item, _ in history}
    assert again == get_items(reader.recommend_from(events, 3, placement="again", market="GB"))
    for name in (None, "again", "discover"):
        default_rows = reader.recommend("u90", placement=name)
        assert default_rows == reader.recommend("unknown", placement=name, market="GB") and len(default_rows) == 3
        assert get_items(default_rows) == get_items(reader.recommend_from([], 3, placement=name, market="GB"))
    hot = get_items(reader.recommend("u3", placement="hot"))
    assert hot == group_lists(tables["hot"], "market")["GB"]
    assert not set(hot) & set(get_items(reader.recommend_from(events, placement="discover", market="GB")))
    cart = get_items(reader.similar("i0", placement="cart", market="DE"), "neighbour")
    assert cart == get_items(reader.recommend_from(["i0"], 3, placement="cart", market="DE"))
    assert len(reader.recommend_from(["i0", cart[0]], 8, placement="cart")) == 8
    assert len(reader.similar("unknown", placement="similar")) == 3
    assert all(is_in_market(item, None) for item in get_items(reader.recommend_from(["i2", "i3"], 30)))
    assert all(is_in_market(item, "FR") for item in get_items(reader.recommend("u3", market="FR")))
    assert all(is_in_market(item, None) for item in get_items(reader.similar("i0", None), "neighbour"))
    model = _load_pyfunc(export)
    params = {"n": 2, "placement": "campaign", "market": "GB"}
    assert model.predict({"item": ["i2"]}, params) == [reader.get_audience("i2", **params)] != [[]]
    params["placement"] = "genres"
    assert model.predict({"group": ["a1"]}, params) == [reader.recommend(group="a1", **params)] != [[]]
    for options, expected in (
        ({"placement": "agin"}, "no placement 'agin'. Did you mean 'again'"),
        ({"market": "gb"}, "no market 'gb'. Did you mean 'GB'"),
        ({"placement": "genres", "group": "a9"}, "no group 'a9'"),
        ({"placement": "cart"}, "Read it with `similar`"),
    ):
        with pytest.raises(InputError, match=expected):
            reader.recommend("u3", **options)

    harness.write_events("new.csv", [("u90", item, 1, f"{make_date(3)} 10:00:00") for item in ("i2", "i4")])
    harness("fold-in", directory / "fold-in", "--date", make_date(3))
    assert_markets_hold(directory / "fold-in")
    folded = Reader(export, fold_in=directory / "fold-in")
    assert get_items(folded.recommend("u90", placement="again")) == ["i2"]
    assert folded.recommend("u3", placement="discover") == reader.recommend("u3", placement="discover")

    user = tables["campaign"]["user"].max()
    removed_counts = json.JSONDecoder().raw_decode(harness("erase", user))[0]["rows_removed"]
    for name in ("placement_user_lists", "placement_audiences", "user_markets"):
        assert removed_counts[name] and user not in set(harness.read_table(name)["user"])
