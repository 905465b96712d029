"""The boosted ranker: its accuracy, its rules, and that no later event leaks into its features."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import xgboost

from cfspark.config import Config
from cfspark.kernels.trees import sum_trees
from cfspark.ranking.boosting import TrainingRows, average_ensembles, convert_booster, fit_booster
from cfspark.ranking.recommender import flatten_lists
from cfspark.ranking.training import (
    EventSample,
    build_label_window,
    build_snapshot,
    compute_settings_digest,
    fit_ranking,
    score_strategy,
)
from tests.ranking.support import (
    END_TIME,
    ITEM_COUNT,
    WINDOW_DAYS,
    apply_group_cap,
    collect_lists,
    fit_test_model,
    make_catalogue,
    make_config,
    make_trending_events,
)

CUTOFF = END_TIME - timedelta(WINDOW_DAYS)


def score_on_last_window(events):
    """Return the test NDCG of the selected strategy and of the factors, with the last window held out."""
    sample, config = EventSample.from_table(events), make_config()
    ranking = fit_ranking(sample, config, CUTOFF, WINDOW_DAYS)
    window = build_label_window(sample, config, WINDOW_DAYS, CUTOFF)
    return [score_strategy(window, name, ranking.trees) for name in (ranking.record.strategy, "factors", "trending")]


def compute_feature_rows(events, config):
    """Return the features at `CUTOFF` of the first 100 users, by (user, item id)."""
    snapshot = build_snapshot(EventSample.from_table(events), config, WINDOW_DAYS, CUTOFF)
    recommender = snapshot.build_recommender("ranker")
    users = pc.index_in(pa.array(range(100)), snapshot.sample.user_ids).to_numpy()
    ((candidates, features),) = recommender.compute_features(snapshot.build_queries(recommender, users))
    keys = zip(
        candidates.repeat_by_row(np.arange(100)), recommender.items.ids.take(candidates.items).to_pylist(), strict=True
    )
    return dict(zip(keys, np.stack(list(features.values()), axis=1).tolist(), strict=True))


def test_ranker_beats_factors_and_trending_on_later_events():
    selected, factors, trending = score_on_last_window(make_trending_events())
    assert selected > 0.3
    assert selected > 1.25 * max(factors, trending)


def test_shuffled_times_give_no_gain():
    events = make_trending_events()
    shuffled_times = events["time"].take(np.random.default_rng(0).permutation(len(events)))
    selected, factors, _ = score_on_last_window(events.drop_columns("time").append_column("time", shuffled_times))
    assert selected == pytest.approx(factors, rel=0.08)


@pytest.mark.parametrize("exclude", [{}, {"view": "none", "buy": 10}])
def test_events_after_the_cutoff_change_no_feature(exclude):
    config = Config(model={"rank": 8}, events={"half_life_days": 20}, lists={"exclude": exclude})
    events = make_trending_events()
    earlier = events.filter(pc.field("time") < CUTOFF)
    # Other events, with new users and items whose ids sort first, and with returns.
    later = make_trending_events(seed=1).filter(pc.field("time") >= CUTOFF).to_pandas()
    later[["user", "item", "value"]] -= [20, 20, 2]
    altered = pa.concat_tables([pa.Table.from_pandas(later, events.schema), earlier])
    expected = compute_feature_rows(events, config)
    assert len(expected) > 2500
    assert compute_feature_rows(altered, config) == expected


def test_fit_does_not_depend_on_the_order_of_events():
    events = make_trending_events()
    shuffled = events.take(np.random.default_rng(0).permutation(len(events)))
    assert fit_ranking(EventSample.from_table(shuffled), make_config(), END_TIME, WINDOW_DAYS) == fit_test_model()[1]


def test_best_validated_strategy_is_selected():
    record = fit_test_model()[1].record
    assert record.strategy == "ranker" == max(record.validation.ndcg, key=record.validation.ndcg.get)
    assert set(record.validation.ndcg) == {"ranker", "factors", "trending"}
    assert f"ranker {record.validation.ndcg['ranker']:.4f}" in record.describe()


def test_too_few_labels_fall_back_to_factors_with_a_reason():
    sample = EventSample.from_table(make_trending_events(event_count=2000, user_count=50))
    ranking = fit_ranking(sample, make_config(), END_TIME, WINDOW_DAYS)
    assert (ranking.record.strategy, ranking.trees) == ("factors", None)
    assert "100 users" in ranking.record.describe()


def test_settings_digest_changes_only_with_settings_that_affect_the_ranker():
    digest = compute_settings_digest(Config())
    for key, value in {
        "lists.n": 3,
        "lists.explain": 2,
        "model.warm_start": False,
        "lists.ranker_refit_days": 1,
    }.items():
        assert compute_settings_digest(Config().override({key: value})) == digest
    for key, value in {"lists.exclude.*": "none", "model.rank": 3, "events.half_life_days": 5}.items():
        assert compute_settings_digest(Config().override({key: value})) != digest


@pytest.mark.parametrize("row_count", [60, 3000])
def test_tree_kernel_matches_the_booster(row_count):
    random = np.random.default_rng(0)
    features = random.integers(-5, 5, (row_count, 4)).astype(np.float32)  # values often equal a threshold
    labels = features[:, 0] * features[:, 1] + random.normal(size=row_count) > 1
    rows, initial_logits = TrainingRows(list("abcd"), features, labels), np.full(row_count, -0.5)
    boosters = [fit_booster(rows, initial_logits, seed) for seed in (0, 1)]
    trees = average_ensembles([convert_booster(booster, -0.5) for booster in boosters], [3, 1])
    arrays = np.array(trees.split_features, "u4"), np.array(trees.thresholds, "f4"), np.array(trees.leaf_values, "f4")
    matrix = xgboost.DMatrix(features, base_margin=initial_logits, feature_names=rows.feature_names)
    expected = np.average([booster.predict(matrix, output_margin=True) for booster in boosters], 0, [3, 1])
    np.testing.assert_allclose(sum_trees(features.T.copy(), *arrays) + trees.intercept, expected, atol=1e-5)


def test_mean_score_of_training_candidates_is_their_label_rate():
    window = build_label_window(EventSample.from_table(make_trending_events()), make_config(), WINDOW_DAYS, CUTOFF)
    recommender = window.snapshot.build_recommender("ranker", window.trees)
    ((candidates, features),) = recommender.compute_features(window.snapshot.build_queries(recommender, window.users))
    scores = recommender.strategy.ranker.predict_scores(candidates, np.stack(list(features.values())))
    users = candidates.repeat_by_row(np.arange(len(window.users)))
    labels = window.labels[users, candidates.items]
    has_positive = np.isin(users, users[labels])
    assert scores[has_positive].mean() == pytest.approx(labels[has_positive].mean(), rel=0.05)


@pytest.mark.parametrize("strategy", ["ranker", "trending"])
def test_time_aware_lists_follow_the_rules(strategy):
    snapshot, ranking = fit_test_model()
    eligible, groups = np.arange(ITEM_COUNT) % 4 != 0, np.arange(ITEM_COUNT) % 5
    tables = snapshot.tables | {"catalogue": make_catalogue(snapshot.tables["catalogue"]["users"], eligible, groups)}

    def recommend(**settings):
        variant = replace(snapshot, tables=tables, settings=snapshot.settings.copy_with(**settings))
        recommender = variant.build_recommender(strategy, ranking.trees)
        return collect_lists(recommender, variant.build_queries(recommender, np.arange(40)))

    interactions = snapshot.interactions
    for user, (full, capped) in enumerate(zip(recommend(n=150), recommend(n=30, max_per_group=2), strict=True)):
        assert sorted(full) == sorted(
            set(np.flatnonzero(eligible)) - set(interactions.items[interactions.users == user])
        )
        assert capped == apply_group_cap(full, groups, 2)


def test_own_items_are_recommended_only_where_exclude_allows_them():
    snapshot, ranking = fit_test_model(repeats=True)
    assert "pair_overdue" in ranking.trees.feature_names
    excluded = snapshot.interactions.users % 2 == 0
    snapshot = replace(snapshot, interactions=snapshot.interactions._replace(excluded=excluded))
    recommender = snapshot.build_recommender("ranker", ranking.trees)
    lists = collect_lists(recommender, snapshot.build_queries(recommender, np.arange(100)))
    pairs = set(zip(snapshot.interactions.users, snapshot.interactions.items, strict=True))
    repeat_counts = np.array([sum((user, item) in pairs for item in items) for user, items in enumerate(lists)])
    assert repeat_counts[::2].max() == 0 and repeat_counts[1::2].mean() > 2


def test_popular_list_follows_recent_demand():
    snapshot, ranking = fit_test_model()
    recommender = snapshot.build_recommender("ranker", ranking.trees)
    rows = flatten_lists(recommender.recommend(recommender.build_empty_query())).to_pydict()
    recent_counts = np.bincount(make_trending_events().filter(pc.field("time") >= CUTOFF)["item"])
    assert set(rows["item"]) <= set(np.argsort(-recent_counts)[:30])
    assert rows["source"] == ["popular"] * 10 and rows["score"] == sorted(rows["score"], reverse=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.method": "nmf"},
        {"events.kind": "ratings"},
        {"events.kind": "ratings", "model.method": "biases"},
        {"events.window_days": 20, "events.half_life_days": 2},
    ],
)
def test_ranker_improves_on_the_factors_of_other_models(settings):
    sample = EventSample.from_table(make_trending_events())
    ndcg = fit_ranking(sample, make_config().override(settings), END_TIME, WINDOW_DAYS).record.validation.ndcg
    assert ndcg["ranker"] > ndcg["factors"]


def test_ranker_is_fitted_when_times_are_dates_and_partly_absent():
    events = make_trending_events()
    has_time = np.random.default_rng(0).random(len(events)) > 0.15
    dates = pc.if_else(has_time, pc.floor_temporal(events["time"], unit="day"), None)
    selected, factors, trending = score_on_last_window(events.drop_columns("time").append_column("time", dates))
    assert selected > 1.25 * max(factors, trending)
