"""Where most users have one item, lists are ranked by the better of factors and popularity."""

import numpy as np
import pyarrow as pa
import pytest

import cfspark
from cfspark.config import Config
from cfspark.ranking.short_histories import find_reason_for_popularity

USER_COUNT, ITEM_COUNT, TASTE_COUNT = 3000, 150, 8


def generate_pairs(repeat_fraction, taste_weight):
    """Give `repeat_fraction` of the users a second item. A taste multiplies its items' odds by `taste_weight`."""
    generator = np.random.default_rng(0)
    users, items = [], []
    for user in range(USER_COUNT):
        weights = np.where(np.arange(ITEM_COUNT) % TASTE_COUNT == user % TASTE_COUNT, taste_weight, 1)
        weights = weights / np.arange(1, ITEM_COUNT + 1)
        item_count = 2 if generator.random() < repeat_fraction else 1
        items += list(generator.choice(ITEM_COUNT, item_count, replace=False, p=weights / weights.sum()))
        users += [user] * item_count
    return pa.table({"user": users, "item": items, "value": np.ones(len(users), np.float32)})


@pytest.mark.parametrize(
    ("repeat_fraction", "taste_weight", "expects_popularity"),
    [(0, 1, True), (0.1, 1, True), (0.3, 1, True), (0.3, 1000, False), (0.9, 1, False)],
)
def test_choice_between_factors_and_popularity(repeat_fraction, taste_weight, expects_popularity):
    reason = find_reason_for_popularity(generate_pairs(repeat_fraction, taste_weight), Config())
    assert (reason is not None) == expects_popularity


def test_lists_equal_popularity_without_the_users_own_item(spark):
    pairs = generate_pairs(0.02, 1)
    models = cfspark.fit_models(spark.createDataFrame(pairs), Config(lists={"n": 3}))
    lists = models.recommend().toArrow().to_pandas().sort_values("rank").groupby("user")["item"].agg(list)
    models.unpersist()
    popular_items = np.argsort(-np.bincount(pairs["item"]), kind="stable")[:5].tolist()
    histories = pairs.to_pandas().groupby("user")["item"].agg(set)
    expected = {user: [item for item in popular_items if item not in seen][:3] for user, seen in histories.items()}
    assert lists.to_dict() == expected
