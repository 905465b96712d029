"""Fits and validates the boosted ranker on a bounded sample of events, in one process.

For each of the latest label windows, the models are fitted from a cold start on the earlier events alone. The code
that serves lists then computes candidates and features, and the window's events label them. Each window
gets its own trees, and the ranker is their mean. Trees fitted to all windows at once would learn to recognise the
latest window, and so follow it even where it is a holiday.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse
from threadpoolctl import threadpool_limits

from cfspark.config import Config, Events, Lists
from cfspark.data.aggregation import aggregate_events
from cfspark.data.interactions import SECONDS_PER_DAY, EventArrays, Interactions, convert_to_days
from cfspark.data.trends import compute_trends
from cfspark.factorisation.local import build_local_blocks, fit_local_factors
from cfspark.factorisation.records import build_factor_record
from cfspark.kernels import Array
from cfspark.kernels.arrays import build_csr, encode_ids, lookup_indices
from cfspark.kernels.candidates import find_entries
from cfspark.kernels.hashing import hash_ids
from cfspark.kernels.ndcg import compute_ndcg
from cfspark.ranking.base import QueryBatch
from cfspark.ranking.boosting import TrainingRows, average_ensembles, fit_trees
from cfspark.ranking.recommender import Recommender, flatten_lists
from cfspark.ranking.strategies import get_time_scale
from cfspark.schemas.base import Record, compute_digest
from cfspark.schemas.models import RankingRecord, Strategy, TreeEnsembleRecord, ValidationRecord

WINDOW_COUNT = 3
LATEST_WINDOW_WEIGHT = 1.5  # in the mean of the windows' rankers; the others weigh 1
MAX_WINDOW_USERS = 5000
MIN_WINDOW_USERS = 100  # with a label among their candidates
VALIDATION_LIST_LENGTH = 10
FEATURE_VERSION = 2  # increase it when a feature changes its meaning, so that no stored ranker is reused
VALIDATED_STRATEGIES: tuple[Strategy, ...] = "factors", "ranker", "trending"  # the earlier one wins a tie


class FittedRanking(NamedTuple):
    """`trees` is set if the strategy is `ranker`."""

    record: RankingRecord
    trees: TreeEnsembleRecord | None = None


class EventSample(NamedTuple):
    """`events` has indices into `user_ids` and `item_ids`, which are sorted."""

    events: EventArrays
    user_ids: pa.Array
    item_ids: pa.Array

    @classmethod
    def from_table(cls, table: pa.Table) -> EventSample:
        """Encode rows of (user, item, value, time, type[, load]). Their order has no effect."""
        user_ids, users, _ = encode_ids(table["user"])
        item_ids, items, _ = encode_ids(table["item"])
        type_names, types, _ = encode_ids(table["type"].fill_null(""))
        values = table["value"].to_numpy()
        events = EventArrays(users, items, values, convert_to_days(table["time"]), types, type_names.to_pylist())
        order = np.lexsort([values, encode_ids(table["load"])[1]] if "load" in table.column_names else [values])
        return cls(events.select_events(order), user_ids, item_ids)


@dataclass(frozen=True)
class Snapshot:
    """The models and interactions of a sample as they were at one time."""

    sample: EventSample
    settings: Lists
    interactions: Interactions
    user_factors: pa.Table
    tables: dict[str, pa.Table]
    records: dict[str, Record]

    def build_recommender(self, strategy_name: str, trees: TreeEnsembleRecord | None = None) -> Recommender:
        records = self.records | {"ranker": trees} if trees else self.records
        return Recommender(self.settings, self.tables, records, strategy_name)

    def build_queries(self, recommender: Recommender, users: Array) -> QueryBatch:
        """Return the queries of the sample's `users`."""
        rows = np.full(len(self.sample.user_ids), -1, np.int32)
        rows[users] = np.arange(len(users))
        interactions = self.interactions._replace(users=rows[self.interactions.users])
        return recommender.build_queries(self.sample.user_ids.take(users), interactions, self.user_factors)


class LabelWindow(NamedTuple):
    """A snapshot, with what a sample of users took in the window that follows it, and the trees that predict it."""

    snapshot: Snapshot
    users: Array
    labels: sparse.csr_array  # `users` by items
    trees: TreeEnsembleRecord


def fall_back_to_factors(reason: str, reference_time: datetime | None = None) -> FittedRanking:
    """Return the ranking of a model for which no ranker is fitted, with the `reason` for a summary."""
    return FittedRanking(RankingRecord(strategy="factors", reason=reason, reference_time=reference_time))


def compute_settings_digest(config: Config) -> str:
    """Return the digest of all settings that a fitted ranker depends on."""
    included = {"timezone": True, "events": True, "model": True, "lists": {"exclude", "ranker_max_events"}}
    settings = config.model_dump(include=included, exclude={"model": {"warm_start"}}, exclude_defaults=True)  # type: ignore[arg-type]
    return compute_digest([FEATURE_VERSION, {section: values for section, values in settings.items() if values}])


def fit_ranking(sample: EventSample, config: Config, reference_time: datetime, window_days: int) -> FittedRanking:
    """Fit the ranker, and select the strategy with the best NDCG on the latest window.

    The validated ranker is trained without that window. If it wins, that window's trees are added.

    Args:
        sample: All events of a sample of users.
        config: Supplies the `events`, `model` and `lists` settings.
        reference_time: The end of the latest window.
        window_days: The length of each window.
    """
    cutoffs = [reference_time - timedelta(window_days * (index + 1)) for index in range(WINDOW_COUNT)]
    # One BLAS thread per window makes the result independent of the number of cores.
    with threadpool_limits(1), ThreadPoolExecutor() as executor:
        optional_windows = list(executor.map(partial(build_label_window, sample, config, window_days), cutoffs))
        windows = [window for window in optional_windows if window]
        if not (optional_windows[0] and len(windows) > 1):
            reason = f"the latest {window_days}-day windows have fewer than {MIN_WINDOW_USERS} users to learn from"
            return fall_back_to_factors(reason, reference_time)
        validated_trees = _average_windows(windows[1:])
        ndcg = {name: score_strategy(windows[0], name, validated_trees) for name in VALIDATED_STRATEGIES}
    strategy = max(VALIDATED_STRATEGIES, key=ndcg.__getitem__)
    validation = ValidationRecord(
        ndcg=ndcg,
        user_count=len(windows[0].users),
        end_time=reference_time,
        settings_digest=compute_settings_digest(config),
    )
    record = RankingRecord(
        strategy=strategy, reference_time=reference_time, window_days=window_days, validation=validation
    )
    return FittedRanking(record, _average_windows(windows) if strategy == "ranker" else None)


def build_snapshot(sample: EventSample, config: Config, window_days: int, cutoff: datetime) -> Snapshot | None:
    """Fit the factors and trends to the events before `cutoff`. Return None if they hold no preference.

    Today's `items.available` and `lists.blocked` are not used, because they may reflect later events.
    """
    ranking = RankingRecord(strategy="ranker", reference_time=cutoff, window_days=window_days)
    scale = get_time_scale(ranking)
    settings = Lists(n=VALIDATION_LIST_LENGTH, exclude=config.lists.exclude)
    interactions = aggregate_events(sample.events, config.events, settings, scale.reference_day)
    assert interactions.values is not None and interactions.times is not None
    is_preference = ~np.isnan(interactions.values)
    if not is_preference.any():
        return None
    items = interactions.items[is_preference]
    pairs = pa.table(
        {
            "user": sample.user_ids.take(interactions.users[is_preference]),
            "item": sample.item_ids.take(items),
            "value": interactions.values[is_preference],
        }
    )
    factors = fit_local_factors(build_local_blocks(pairs, config.ratings), config.model, config.ratings)
    user_counts = np.bincount(items, minlength=len(sample.item_ids))
    catalogue = {
        "item": sample.item_ids,
        "users": user_counts,
        "eligible": user_counts > 0,
        "group": pa.nulls(len(user_counts), pa.string()),
    }
    tables = {
        "catalogue": pa.table(catalogue),
        "item_factors": factors.items,
        "trending": compute_trends(pairs["item"], interactions.times.select_pairs(is_preference), scale),
    }
    records: dict[str, Record] = {"factors": build_factor_record(factors.summary), "ranking": ranking}
    return Snapshot(sample, settings, interactions, factors.users, tables, records)


def build_label_window(sample: EventSample, config: Config, window_days: int, cutoff: datetime) -> LabelWindow | None:
    """Return the window that starts at `cutoff`, or None if fewer than `MIN_WINDOW_USERS` can be learnt from."""
    start_day, end_day = (time.timestamp() / SECONDS_PER_DAY for time in (cutoff, cutoff + timedelta(window_days)))
    window_events = sample.events.select_events((sample.events.days >= start_day) & (sample.events.days < end_day))
    if len(np.unique(window_events.users)) < MIN_WINDOW_USERS:
        return None
    snapshot = build_snapshot(sample, config, window_days, cutoff)
    if snapshot is None:
        return None
    labels = _build_labels(snapshot, window_events, config.events, end_day)
    users = np.flatnonzero(np.diff(labels.indptr))
    users = np.sort(users[np.argsort(hash_ids(sample.user_ids.take(users)), kind="stable")[:MAX_WINDOW_USERS]])
    labels = labels[users]
    rows = _build_training_rows(snapshot, users, labels)
    return LabelWindow(snapshot, users, labels, fit_trees(rows, config.model.seed)) if rows else None


def score_strategy(window: LabelWindow, strategy_name: str, trees: TreeEnsembleRecord | None) -> float:
    """Return the mean NDCG of the strategy's lists against the labels of `window`."""
    recommender = window.snapshot.build_recommender(strategy_name, trees)
    queries = window.snapshot.build_queries(recommender, window.users)
    lists = flatten_lists(recommender.recommend(queries))
    rows = lookup_indices(lists["user"], queries.ids)
    items = lookup_indices(lists["item"], recommender.items.ids)
    hits = np.zeros((len(queries), VALIDATION_LIST_LENGTH), bool)
    hits[rows, lists["rank"].to_numpy() - 1] = window.labels[rows, items]
    return float(compute_ndcg(hits, np.diff(window.labels.indptr)).mean())


def _build_labels(snapshot: Snapshot, window_events: EventArrays, settings: Events, end_day: float) -> sparse.csr_array:
    """Return the users by items matrix of the window's preferences that the snapshot could have recommended."""
    earlier = snapshot.interactions
    later = aggregate_events(window_events, Events(kind=settings.kind, weights=settings.weights), Lists(), end_day)
    assert earlier.values is not None and later.values is not None
    is_label = later.values >= (np.nanmean(earlier.values) if settings.kind == "ratings" else 0)
    shape = len(snapshot.sample.user_ids), len(snapshot.sample.item_ids)
    return build_csr(later.users, later.items, is_label, shape) > build_csr(
        earlier.users, earlier.items, earlier.excluded, shape
    )


def _build_training_rows(snapshot: Snapshot, users: Array, labels: sparse.csr_array) -> TrainingRows | None:
    """Return the labelled candidates of those `users` who have a positive one, or None if they are too few."""
    recommender = snapshot.build_recommender("ranker")
    feature_names: list[str] = []
    batches = []
    start = usable_user_count = 0
    for candidates, features in recommender.compute_features(snapshot.build_queries(recommender, users)):
        batch_labels = labels[start : start + len(candidates.indptr) - 1]
        start += batch_labels.shape[0]
        is_positive = find_entries(candidates.indptr, candidates.items, batch_labels) >= 0
        is_usable = np.diff(np.append(0, np.cumsum(is_positive))[candidates.indptr]) > 0
        usable_user_count += int(is_usable.sum())
        mask = candidates.repeat_by_row(is_usable)
        feature_names = list(features)
        batches.append((np.stack(list(features.values()), axis=1)[mask], is_positive[mask]))
    if usable_user_count < MIN_WINDOW_USERS:
        return None
    return TrainingRows(feature_names, *map(np.concatenate, zip(*batches, strict=True)))


def _average_windows(windows: list[LabelWindow]) -> TreeEnsembleRecord:
    weights = [LATEST_WINDOW_WEIGHT] + [1] * (len(windows) - 1)
    return average_ensembles([window.trees for window in windows], weights)
