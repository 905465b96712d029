"""Placements in the library: the basket model against a dense oracle, `fit_models`, and `evaluate`."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import cfspark as cf
from cfspark.data.dataset import Dataset, select_event_types
from cfspark.data.markets import add_markets
from cfspark.models.baskets import RAW_PAIR_COUNTS, BasketWeighting, fit_basket_neighbours, select_basket_lines
from cfspark.reporting.evaluation import format_evaluation
from tests.ranking.support import END_TIME, ITEM_COUNT, make_trending_events
from tests.support import group_lists


@pytest.fixture(scope="module")
def events():
    rows = make_trending_events(event_count=3000, user_count=40).to_pandas()
    rows.loc[::10, "value"] *= -1
    return rows.assign(basket=np.where(rows.index % 2, rows["time"].dt.isocalendar().week.astype(str), None))


@pytest.fixture(scope="module")
def items(spark):
    ids = np.arange(ITEM_COUNT)
    markets = np.where(ids % 2, "GB", None)
    return spark.createDataFrame(
        pd.DataFrame({"item": ids, "group": [f"g{item % 3}|all" for item in ids], "markets": markets})
    )


@pytest.mark.parametrize("weighting", [RAW_PAIR_COUNTS, BasketWeighting(20, 5)])
def test_basket_neighbours_match_dense_oracle(spark, events, weighting):
    purchases = events[(events["value"] > 0) & (events["type"] == "buy")]
    baskets = purchases["basket"].fillna(purchases["time"].dt.tz_convert("Asia/Tokyo").dt.strftime("%F"))
    times = purchases.groupby(["user", baskets, "item"])["time"].max()
    ages = ((END_TIME - times) / timedelta(1)).unstack().reindex(columns=range(ITEM_COUNT)).to_numpy()
    weights, recent_weights = (np.nan_to_num(0.5 ** (ages / days)) * ~np.isnan(ages) for days in weighting[:2])
    counts, recent_counts = weights.sum(axis=0), recent_weights.sum(axis=0)
    lift = (recent_counts * counts.sum() / recent_counts.sum() + 5) / (counts + 5)
    scales = (counts + 1) ** -weighting.popularity_exponent * lift**weighting.lift_exponent
    expected = np.sqrt(weights).T @ np.sqrt(weights) / np.maximum(counts, 1e-9)[:, None] * scales
    expected[:, 100:] = 0
    np.fill_diagonal(expected, 0)

    selected = select_event_types(spark.createDataFrame(events), cf.Events(), ["BUY"])
    lines = select_basket_lines(selected, cf.Events(), END_TIME, "Asia/Tokyo")
    rows = fit_basket_neighbours(lines, END_TIME, weighting, 4, spark.range(100).toDF("item"), cf.Compute()).toPandas()
    actual = np.zeros_like(expected)
    actual[rows["item"], rows["neighbour"]] = rows["similarity"]
    np.testing.assert_allclose(rows["similarity"], expected[rows["item"], rows["neighbour"]], rtol=1e-3)
    np.testing.assert_allclose(np.sort(actual)[:, -4:], np.sort(expected)[:, -4:], rtol=1e-3)


def make_config(**placements):
    sections = {"items": {"path": "unused", "group": "group"}, "evaluation": {"test_days": 7}}
    return cf.Config(model={"rank": 4}, lists={"ranking": "factors"}, placements=placements, **sections)


def test_library_builds_a_placement_by_name(spark, events, items):
    config = make_config(
        hot={"kind": "trending", "half_life_days": 3, "groups": ["g1"]},
        cart={"kind": "bought_together", "event_types": ["buys"]},
        misspelt={"kind": "for_you", "groups": ["g7"]},
    )
    users = spark.createDataFrame(pd.DataFrame({"user": [0], "market": ["DE"]}))
    models = cf.fit_models(spark.createDataFrame(events), config, items=items, users=users, until=END_TIME)
    positive = events[events["value"] > 0].groupby(["item", "user"])["time"].max()
    last_times = positive[events.groupby(["item", "user"])["value"].sum() > 0]
    demand = (0.5 ** ((END_TIME - last_times) / timedelta(3))).groupby("item").sum().sort_values(ascending=False)
    ranked = [item for item in demand.index if item % 3 == 1]
    expected = {"GB": ranked[:10], "DE": [item for item in ranked if item % 2 == 0][:10]}
    assert group_lists(models.recommend(placement="hot"), "market") == expected
    for name, message in (
        ("misspelt", "placements.misspelt.groups: There is no group 'g7'"),
        ("cart", "no event type 'buys'. Did you mean 'buy'"),
        ("cold", "no placement 'cold'"),
    ):
        with pytest.raises(cf.InputError, match=message):
            models.recommend(placement=name)
    models.unpersist()


@pytest.mark.integration
def test_evaluation_scores_each_kind_beside_its_baseline(spark, events, items):
    kinds = "for_you", "buy_again", "trending", "bought_together", "similar_items"
    config = make_config(**{kind: {"kind": kind} for kind in kinds}, audience={"kind": "audience", "groups": ["g0"]})
    result = cf.evaluate(spark.createDataFrame(events), config, items=items, until=END_TIME)
    baselines = [list(systems)[1].partition(",")[0] for systems in result.placements.values()]
    assert baselines == ["popularity", "own order counts", "best window", "pair counts", "popularity", "active users"]
    for name in ("buy_again", "bought_together"):
        model, baseline = result.placements[name].values()
        assert model["ndcg"] > baseline["ndcg"] > 0
    assert result.placements["for_you"]["model"]["ndcg"] == pytest.approx(
        result.scores["model"]["all"]["ndcg"], rel=0.05
    )
    assert "own order counts" in format_evaluation(result)


@pytest.mark.parametrize(
    ("user_market", "default_market", "expected"),
    [
        ("gb", None, "'GB' and 'gb' differ only in case"),
        ("GBB", None, "no item for the market 'GBB'. Did you mean 'GB'"),
        ("GB", "DK", "users.default_market: There is no market 'DK'"),
    ],
)
def test_misspelt_market_is_named(spark, user_market, default_market, expected):
    catalogue = spark.sql("SELECT 1 AS item, true AS eligible, 'GB|FR' AS markets")
    users = spark.createDataFrame(pd.DataFrame({"user": [1], "market": [user_market]}))
    with pytest.raises(cf.InputError, match=expected):
        add_markets(Dataset(None, None, catalogue, END_TIME), users, default_market)
