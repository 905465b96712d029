"""Seeded events with trends, and small models that are fitted without Spark."""

from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
import pyarrow as pa

from cfspark.config import Config
from cfspark.ranking.recommender import flatten_lists
from cfspark.ranking.training import EventSample, build_snapshot, fit_ranking

START_TIME = datetime(2024, 3, 1, tzinfo=UTC)
DAY_COUNT, WINDOW_DAYS = 60, 7
END_TIME = START_TIME + timedelta(DAY_COUNT)
USER_COUNT, ITEM_COUNT, TASTE_COUNT = 400, 150, 5


def make_trending_events(seed=0, event_count=9000, user_count=USER_COUNT):
    """Return events in which each item is in demand around its own day, mostly among the users of its taste."""
    random = np.random.default_rng(seed)
    users = random.integers(user_count, size=event_count)
    days = random.uniform(0, DAY_COUNT, event_count)
    peak_days = random.uniform(0, DAY_COUNT + 5, ITEM_COUNT)
    demand = np.exp(-(((days[:, None] - peak_days) / 7) ** 2)) + 0.03
    demand *= np.where(users[:, None] % TASTE_COUNT == np.arange(ITEM_COUNT) % TASTE_COUNT, 10, 1)
    items = np.argmax(np.log(demand) + random.gumbel(size=demand.shape), axis=1)
    seconds = (START_TIME.timestamp() + days * 86400).astype(np.int64)
    return pa.table(
        {
            "user": users,
            "item": items,
            "value": random.integers(1, 4, event_count).astype(float),
            "time": pa.array(seconds * 10**6, pa.timestamp("us", "UTC")),
            "type": np.where(random.random(event_count) < 0.5, "view", "buy"),
        }
    )


def make_config(**lists):
    return Config(model={"rank": 8}, lists=lists)


@cache
def fit_test_model(repeats=False):
    """Return the snapshot at `END_TIME` of `make_trending_events()`, and its fitted ranking."""
    config = make_config(exclude={"*": "none"} if repeats else {})
    sample = EventSample.from_table(make_trending_events())
    return build_snapshot(sample, config, WINDOW_DAYS, END_TIME), fit_ranking(sample, config, END_TIME, WINDOW_DAYS)


def make_catalogue(user_counts, eligible=None, groups=None):
    count = len(user_counts)
    return pa.table(
        {
            "item": np.arange(count),
            "users": user_counts,
            "eligible": np.ones(count, bool) if eligible is None else eligible,
            "group": pa.nulls(count, pa.string()) if groups is None else pa.array(groups).cast(pa.string()),
        }
    )


def collect_lists(recommender, queries, column="item"):
    """Return one list of the values of `column` for each query."""
    rows = flatten_lists(recommender.recommend(queries)).to_pandas()
    lists = rows.groupby("user")[column].agg(list)
    return [lists.get(user, []) for user in queries.ids.to_pylist()]


def select_top_items(scores, allowed, n):
    """Return each row's `n` allowed items of highest score; the lower item wins a tie."""
    orders = np.argsort(-scores, axis=1, kind="stable")
    return [order[row_allowed[order]][:n].tolist() for order, row_allowed in zip(orders, allowed, strict=True)]


def apply_group_cap(items, groups, cap):
    return [
        item for rank, item in enumerate(items) if sum(groups[other] == groups[item] for other in items[:rank]) < cap
    ]
