"""Chooses between factors and popularity for data in which most users have a single item.

Such users link no two items, so the factors' scores for unseen items can be noise, and rank worse than popularity.
Whether they do depends on how distinct the tastes are, so the choice is validated on held-out items.
"""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from cfspark.config import Config, Events
from cfspark.data.interactions import EventArrays
from cfspark.kernels.arrays import build_csr, encode_ids
from cfspark.ranking.training import MAX_WINDOW_USERS, EventSample, LabelWindow, build_snapshot, score_strategy
from cfspark.schemas.models import TreeEnsembleRecord

MIN_USER_COUNT = 100
MIN_SINGLE_ITEM_FRACTION = 0.5
HOLDOUT_FRACTION = 1 / 3  # of the users with several items; the others remain to link items
MIN_HOLDOUT_USER_COUNT = 30
CUTOFF = datetime.fromtimestamp(0, UTC)  # any time serves, because the pairs have none


def find_reason_for_popularity(pairs: pa.Table, config: Config) -> str | None:
    """Return why lists should be ranked by popularity, or None if the factors should rank them.

    Args:
        pairs: The preferences of a sample of users, as (user, item, value). Their order has no effect.
        config: Supplies the `model` settings.
    """
    user_ids, users, _ = encode_ids(pairs["user"])
    item_ids, items, _ = encode_ids(pairs["item"])
    item_counts = np.bincount(users)
    if len(item_counts) < MIN_USER_COUNT or np.mean(item_counts == 1) < MIN_SINGLE_ITEM_FRACTION:
        return None
    description = f"{np.mean(item_counts == 1):.0%} of users have one item"
    generator, candidates = np.random.default_rng(config.model.seed), np.flatnonzero(item_counts > 1)
    holdout_count = min(int(HOLDOUT_FRACTION * len(candidates)), MAX_WINDOW_USERS)
    if holdout_count < MIN_HOLDOUT_USER_COUNT:
        return f"{description}, and only {len(candidates)} have more"

    holdout_users = np.sort(generator.choice(candidates, holdout_count, replace=False))
    first_indices = np.cumsum(item_counts) - item_counts
    holdout = np.lexsort([items, users])[first_indices[holdout_users] + generator.integers(item_counts[holdout_users])]
    days = np.full(len(users), -1.0)
    days[holdout] = 1.0  # after CUTOFF
    events = EventArrays(users, items, pairs["value"].to_numpy(), days, np.zeros(len(users), np.int32), ["event"])
    # The values are already weighted and scaled.
    plain_config = Config(model=config.model, events=Events(scaling="linear"))
    snapshot = build_snapshot(EventSample(events, user_ids, item_ids), plain_config, 1, CUTOFF)
    assert snapshot is not None
    shape = holdout_count, len(item_ids)
    labels = build_csr(np.arange(holdout_count), items[holdout], np.ones(holdout_count, bool), shape)
    no_trees = TreeEnsembleRecord(feature_names=[], split_features=[], thresholds=[], leaf_values=[], intercept=0)
    window = LabelWindow(snapshot, holdout_users, labels, no_trees)
    ndcg = {name: score_strategy(window, name, None) for name in ("factors", "popularity")}
    if ndcg["factors"] > ndcg["popularity"]:
        return None
    scores = ", ".join(f"{name} {score:.4f}" for name, score in ndcg.items())
    return f"{description}; NDCG@10 on held-out items: {scores}"
