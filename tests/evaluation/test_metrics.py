import numpy as np
import pandas as pd
import pytest
from pyspark.ml.evaluation import RankingEvaluator
from scipy import stats

from cfspark.evaluation.metrics import TopNEvaluator, compute_paired_difference


def score_lists(lists, test_items, k, history_counts=1):
    pairs = pd.DataFrame(
        [(user, item) for user, items in test_items.items() for item in items], columns=["user", "item"]
    )
    rows = [(user, item, rank) for user, items in lists.items() for rank, item in enumerate(items, 1)]
    evaluator = TopNEvaluator(pairs, pd.Series(history_counts, list(test_items)), pd.Series(1, list("abcx")), k)
    return evaluator.score_lists(pd.DataFrame(rows, columns=["user", "item", "rank"])).scores


def test_metrics_match_a_worked_example_in_which_one_user_has_no_list():
    scores = score_lists({"u1": "axb"}, {"u1": "abcd", "u2": "a"}, 3, history_counts=[5, 0])
    expected = {"precision": 0.667, "recall": 0.5, "ndcg": 0.704, "map": 0.556, "mrr": 1, "hit_rate": 1}
    for segment, fraction in (("light", 1), ("cold", 0), ("all", 0.5)):
        for name, value in expected.items():
            assert scores[segment][name] == pytest.approx(value * fraction, abs=1e-3)
    assert [scores["all"][name] for name in ("users", "coverage", "novelty", "gini")] == [2, 0.75, 2, 0.25]


def test_metrics_match_mllib(spark):
    random = np.random.default_rng(0)
    lists, test_items = (
        {user: random.permutation(20)[: random.integers(1, 12)].tolist() for user in range(50)} for _ in range(2)
    )
    rows = [(list(map(float, lists[user])), list(map(float, test_items[user]))) for user in lists]
    frame = spark.createDataFrame(rows, ["prediction", "label"])
    scores = score_lists(lists, test_items, 5)["all"]
    mllib_names = {
        "precision": "precisionAtK",
        "recall": "recallAtK",
        "ndcg": "ndcgAtK",
        "map": "meanAveragePrecisionAtK",
    }
    for name, mllib_name in mllib_names.items():
        assert scores[name] == pytest.approx(RankingEvaluator(metricName=mllib_name, k=5).evaluate(frame))


def test_paired_difference_matches_a_paired_t_interval_on_the_common_users():
    random = np.random.default_rng(0)
    first = pd.Series(random.random(1000))
    second = (first + random.normal(0.01, 0.05, 1000))[100:]
    mean, error = compute_paired_difference(first, second[::-1])
    assert (mean - error, mean + error) == pytest.approx(
        stats.ttest_rel(first[100:], second).confidence_interval(), abs=1e-4
    )
