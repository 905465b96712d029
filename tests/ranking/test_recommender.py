"""Lists from factors and neighbours against dense oracles, and the contract of every source and ranker."""

import numpy as np
import pyarrow as pa
import pytest

from cfspark.config import Lists, Model
from cfspark.data.interactions import Interactions, PairTimes
from cfspark.factorisation.local import build_local_blocks, fit_local_factors
from cfspark.factorisation.records import build_factor_record
from cfspark.kernels.arrays import to_matrix
from cfspark.kernels.candidates import merge_rows
from cfspark.ranking import recommender as recommender_module
from cfspark.ranking.base import Candidates, ItemIndex, QueryBatch
from cfspark.ranking.recommender import Recommender, flatten_lists
from cfspark.ranking.sources import FactorSource, HistorySource, ItemScoreSource, NeighbourSource, group_neighbours
from cfspark.ranking.spill import concat_tables
from tests.ranking.support import apply_group_cap, collect_lists, fit_test_model, make_catalogue, select_top_items
from tests.support import make_clustered_matrix, to_pair_table

VALUES = make_clustered_matrix(60, 80)
USER_COUNT, ITEM_COUNT = VALUES.shape
SEEN, STRENGTHS = ~np.isnan(VALUES), np.nan_to_num(VALUES)
USER_COUNTS = SEEN.sum(axis=0)
ELIGIBLE = np.arange(ITEM_COUNT) % 11 != 3
GROUPS = np.arange(ITEM_COUNT) % 3
ALLOWED = ~SEEN & ELIGIBLE
CATALOGUE = make_catalogue(USER_COUNTS, ELIGIBLE, GROUPS)
RANDOM = np.random.default_rng(0)
SIMILARITIES = (RANDOM.random((ITEM_COUNT, ITEM_COUNT)) * (RANDOM.random((ITEM_COUNT, ITEM_COUNT)) < 0.3)).astype("f4")
NEIGHBOUR_SCORES = STRENGTHS @ (SIMILARITIES / np.sqrt(1 + SIMILARITIES.sum(axis=1, keepdims=True))).T
PAIR_AGES = RANDOM.uniform(0, 100, VALUES.shape)


@pytest.fixture(scope="module")
def factors():
    return fit_local_factors(build_local_blocks(to_pair_table(VALUES), False), Model(rank=5), False)


@pytest.fixture(scope="module")
def factor_scores(factors):
    return to_matrix(factors.users["factors"], 5) @ to_matrix(factors.items["factors"], 5).T


def make_neighbour_table():
    items, neighbours = np.nonzero(SIMILARITIES)
    return group_neighbours(
        pa.table({"item": items, "neighbour": neighbours, "similarity": SIMILARITIES[items, neighbours]})
    )


def make_interactions(excluded=SEEN):
    users, items = np.nonzero(SEEN)
    ones = np.ones(len(users), np.float32)
    times = PairTimes(ones, ones, -PAIR_AGES[SEEN], -PAIR_AGES[SEEN])
    return Interactions(users, items, VALUES[SEEN].astype("f4"), excluded[SEEN], times)


def build_recommender(factors, max_bytes=np.inf, fold_in=False, **settings):
    tables = {"catalogue": CATALOGUE, "item_factors": factors.items, "neighbours": make_neighbour_table()}
    recommender = Recommender(
        Lists(**settings), tables, {"factors": build_factor_record(factors.summary)}, None, max_bytes
    )
    user_factors = None if fold_in else factors.users
    return recommender, recommender.build_queries(pa.array(range(USER_COUNT)), make_interactions(), user_factors)


@pytest.mark.parametrize("max_bytes", [np.inf, 200])
@pytest.mark.parametrize("source_name", ["factors", "neighbours", "item score", "history"])
def test_source_contract(factors, factor_scores, source_name, max_bytes):
    items, scales = ItemIndex.from_catalogue(CATALOGUE), np.linspace(0.5, 2, ITEM_COUNT)
    source, scores = {
        "factors": (FactorSource(items, factors.items, scales, None, max_bytes), factor_scores * scales),
        "neighbours": (NeighbourSource(items, make_neighbour_table(), scales, max_bytes), NEIGHBOUR_SCORES * scales),
        "item score": (ItemScoreSource(items, scales), np.tile(scales, (USER_COUNT, 1))),
        "history": (HistorySource(items, 0), SEEN * 0.5 ** (PAIR_AGES / 60)),
    }[source_name]
    excluded = SEEN & (np.arange(ITEM_COUNT) % 2 == 0)
    vectors = to_matrix(factors.users["factors"], 5).copy()
    queries = QueryBatch.from_interactions(
        pa.array(range(USER_COUNT)), make_interactions(excluded), ITEM_COUNT, vectors
    )
    allowed = ~excluded & ELIGIBLE & ((scores > 0) | (source_name == "factors"))
    expected = select_top_items(scores, allowed, 7)

    top_k = source.retrieve_candidates(queries, 7)
    assert [row.tolist() for row in np.split(top_k.items, top_k.indptr[1:-1])] == expected
    np.testing.assert_allclose(top_k.scores, scores[top_k.row_indices, top_k.items], atol=1e-5)
    assert [source.retrieve_candidates(query, 7).items.tolist() for _, query in queries.iterate_slices(1)] == expected

    eligible_items = np.flatnonzero(ELIGIBLE).astype(np.int32)
    indptr = np.arange(USER_COUNT + 1) * len(eligible_items)
    candidates = Candidates(indptr, np.tile(eligible_items, USER_COUNT), [], [])
    np.testing.assert_allclose(source.score_candidates(queries, candidates), scores[:, ELIGIBLE].ravel(), atol=1e-5)


@pytest.mark.parametrize("ranker_name", ["blend", "trees", "trees with repeats"])
def test_ranker_contract(factors, ranker_name):
    if ranker_name == "blend":
        recommender, queries = build_recommender(factors, blend=0.5)
    else:
        snapshot, ranking = fit_test_model(repeats=ranker_name != "trees")
        recommender = snapshot.build_recommender("ranker", ranking.trees)
        queries = snapshot.build_queries(recommender, np.arange(50))
    ranker = recommender.strategy.ranker

    def predict_scores(batch):
        retrieved = [retrieval.source.retrieve_candidates(batch, 9) for retrieval in recommender.strategy.retrievals]
        indptr, items, positions = merge_rows(retrieved, len(recommender.items))
        candidates = Candidates(indptr, items, retrieved, positions)
        features = ranker.compute_features(batch, candidates)
        assert features.dtype == np.float32 and features.shape[1] == len(items) and np.isfinite(features).all()
        assert ranker.compute_source_weights(retrieved).shape == (len(retrieved), len(batch))
        return ranker.predict_scores(candidates, features)

    scores = predict_scores(queries)
    assert scores.dtype == np.float32 and scores.std() > 0
    batch_scores = [predict_scores(batch) for _, batch in queries.iterate_slices(7)]
    np.testing.assert_allclose(np.concatenate(batch_scores), scores, rtol=1e-5)


@pytest.mark.parametrize("discount", [0, 0.5])
@pytest.mark.parametrize("fold_in", [False, True])
def test_factor_order_matches_dense_oracle(factors, factor_scores, discount, fold_in):
    lists = collect_lists(*build_recommender(factors, fold_in=fold_in, n=4, popularity_discount=discount), "score")
    scores = factor_scores / USER_COUNTS**discount
    expected = np.take_along_axis(scores, np.array(select_top_items(scores, ALLOWED, 4)), 1)
    np.testing.assert_allclose(lists, expected, atol=2e-3 if fold_in else 1e-6)


@pytest.mark.parametrize("blend", [0.2, 0.7])
@pytest.mark.parametrize("max_bytes", [np.inf, 200])
def test_blend_order_matches_dense_oracle(factors, factor_scores, blend, max_bytes):
    blended, retrieved = np.zeros(VALUES.shape), np.zeros(VALUES.shape, bool)
    for scores, allowed, weight in (
        (factor_scores, ALLOWED, 1 - blend),
        (NEIGHBOUR_SCORES, ALLOWED & (NEIGHBOUR_SCORES > 0), blend),
    ):
        for user, items in enumerate(select_top_items(scores, allowed, 15)):
            blended[user, items] += weight * scores[user, items] / abs(scores[user, items[0]])
            retrieved[user, items] = True
    recommender, queries = build_recommender(factors, max_bytes, n=3, blend=blend)
    assert collect_lists(recommender, queries) == select_top_items(blended, retrieved, 3)
    assert collect_lists(recommender, queries, "source") == [["blend"] * 3] * USER_COUNT


def test_group_cap_selects_from_candidates_and_then_from_popularity(factors, factor_scores):
    candidates = select_top_items(factor_scores, ALLOWED, 15)
    popular = select_top_items(np.tile(USER_COUNTS, (USER_COUNT, 1)), ALLOWED, ITEM_COUNT)
    orders = [list(dict.fromkeys(first + second)) for first, second in zip(candidates, popular, strict=True)]
    lists = collect_lists(*build_recommender(factors, n=3, max_per_group=1))
    assert lists == [apply_group_cap(order, GROUPS, 1)[:3] for order in orders]


@pytest.mark.parametrize("blend", [0, 0.5, 1])
def test_long_list_holds_exactly_the_allowed_items(factors, blend):
    lists = collect_lists(*build_recommender(factors, n=500, blend=blend))
    assert [sorted(items) for items in lists] == [np.flatnonzero(row).tolist() for row in ALLOWED]


def test_empty_history_gets_the_popular_list(factors):
    recommender, _ = build_recommender(factors, n=4)
    rows = flatten_lists(recommender.recommend(recommender.build_empty_query())).to_pydict()
    assert [rows["item"]] == select_top_items(USER_COUNTS[None], [ELIGIBLE], 4)
    assert rows["score"] == pytest.approx(USER_COUNTS[rows["item"]] / USER_COUNTS.sum())
    assert (rows["rank"], rows["source"]) == ([1, 2, 3, 4], ["popular"] * 4)


def test_batch_sizes_do_not_change_lists(factors, monkeypatch):
    settings = {"n": 4, "blend": 0.3, "max_per_group": 2}
    expected = collect_lists(*build_recommender(factors, **settings))
    monkeypatch.setattr(recommender_module, "RETRIEVAL_BATCH_CANDIDATES", 900)
    monkeypatch.setattr(recommender_module, "OUTPUT_BATCH_CANDIDATES", 200)
    assert collect_lists(*build_recommender(factors, **settings)) == expected


@pytest.mark.parametrize("blend", [0, 1])
def test_explanations_are_the_largest_positive_terms_of_unblocked_items(factors, blend):
    item_factors, objective = to_matrix(factors.items["factors"], 5), factors.summary.params.objective
    blocked = np.flatnonzero(~ELIGIBLE)
    recommender, queries = build_recommender(factors, n=3, blend=blend, explain=4, blocked=list(map(str, blocked)))
    for row in flatten_lists(recommender.recommend(queries)).to_pylist():
        strengths = STRENGTHS[row["user"]]
        if blend:
            terms = strengths * SIMILARITIES[row["item"]] / np.sqrt(1 + SIMILARITIES[row["item"]].sum())
        else:
            confidences = 1 + objective.alpha * strengths
            matrix = (item_factors.T * confidences) @ item_factors + objective.reg * np.eye(5)
            terms = item_factors @ np.linalg.solve(matrix, item_factors[row["item"]]) * confidences * (strengths > 0)
        assert terms.sum() == pytest.approx(row["score"], abs=2e-3)
        (items,) = select_top_items(terms[None], [(terms > 0) & ELIGIBLE], 4)
        assert [term["contribution"] for term in row["because"]] == pytest.approx(terms[items], abs=1e-3)
        assert all(ELIGIBLE[term["item"]] and strengths[term["item"]] for term in row["because"])


def test_table_above_the_budget_is_memory_mapped():
    def generate_tables():
        return (pa.table({"value": pa.array(range(start, start + 1000))}) for start in range(0, 50_000, 1000))

    allocated_bytes = pa.total_allocated_bytes()
    table = concat_tables(generate_tables(), 10_000)
    assert pa.total_allocated_bytes() - allocated_bytes < 10_000
    assert table == pa.concat_tables(generate_tables())
