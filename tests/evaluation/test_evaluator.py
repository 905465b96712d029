from contextlib import closing
from datetime import UTC, datetime

import pytest
from pyspark.sql import functions as F

from cfspark import Config, Evaluation, evaluate
from cfspark.data.side_information import SideInformation
from cfspark.data.splits import split_events
from cfspark.evaluation.evaluator import PreparedSplit
from cfspark.evaluation.parallel import LocalTrialData, SharedTrialData
from tests.ranking.support import make_trending_events
from tests.support import make_date

NOW = datetime(2025, 1, 1, tzinfo=UTC)


@pytest.fixture(scope="module")
def events(spark):
    return spark.createDataFrame(make_trending_events()).coalesce(1).cache()


def collect_rows(frame):
    return sorted(frame.toArrow().to_pandas().itertuples(index=False))


def prepare_split(events, config, items=None):
    return closing(PreparedSplit(split_events(events, config.evaluation, NOW)[0], config, SideInformation(items)))


@pytest.mark.parametrize(("split", "test_count"), [("time", 1800), ("random", 1800), ("last", 400), ("folds", 4500)])
def test_each_event_is_on_one_side_under_any_partitioning(events, split, test_count):
    first, second = (
        split_events(frame, Evaluation(split=split, folds=2), NOW)[0] for frame in (events, events.repartition(3))
    )
    test_rows = collect_rows(first.test)
    assert sorted(test_rows + collect_rows(second.train)) == collect_rows(events)
    assert len(test_rows) == pytest.approx(test_count, rel=0.25)


@pytest.mark.parametrize(("exclude", "expected"), [("all", ["new"]), ("none", ["new", "seen"])])
def test_test_pairs_are_those_that_production_could_recommend(spark, exclude, expected):
    names = ["seen", "new", "blocked", "unavailable"]
    events = spark.createDataFrame(
        [("u", "seen", make_date(1)), *(("u", name, make_date(9)) for name in names)], ["user", "item", "time"]
    )
    items = spark.createDataFrame([(name, name != "unavailable") for name in names], ["item", "available"])
    config = Config(lists={"exclude": {"*": exclude}, "blocked": ["blocked"]}, evaluation={"test_days": 2})
    with prepare_split(events.coalesce(1), config, items.coalesce(1)) as prepared:
        assert sorted(prepared.evaluator.test_pairs["item"]) == expected


def test_evaluate_scores_the_ranker_beside_all_baselines(events):
    config = Config(model={"rank": 8}, lists={"exclude": {"*": "none"}}, evaluation={"test_days": 7})
    test_pairs = split_events(events, config.evaluation, NOW)[0].test.select("user", "item").distinct()
    perfect_lists = test_pairs.withColumn("rank", F.expr("row_number() over (partition by user order by item)"))
    result = evaluate(events, config, lists=perfect_lists)
    ndcg = {name: scores["all"]["ndcg"] for name, scores in result.scores.items()}
    assert list(ndcg) == ["model", "factors", "popularity", "trending", "history", "neighbours", "yours"]
    assert ndcg.pop("yours") == pytest.approx(1)
    assert ndcg.pop("model") > max(0.3, 1.2 * max(ndcg.values()))
    assert ndcg["trending"] > 2 * ndcg["popularity"] and result.trending_days <= 14
    assert result.ranking.startswith("ranker") and result.resolved_values["model.reg"] > 0
    assert "LOSES to yours on NDCG" in result.verdict()


def test_trial_in_one_task_gives_every_user_the_distributed_score(events):
    config = Config(model={"rank": 8}, lists={"blocked": ["1"]}, evaluation={"test_days": 7})
    with prepare_split(events, config) as prepared:
        trial_data = LocalTrialData.from_interactions(
            SharedTrialData.from_split(prepared), prepared.dataset.interactions.toArrow()
        )
        for trial_config in (config, config.override({"lists.blend": 0.4})):
            local, distributed = (data.score_model(trial_config).model.user_metrics for data in (trial_data, prepared))
            assert local.to_numpy() == pytest.approx(distributed.to_numpy())


def test_random_split_is_ranked_by_factors(events):
    with prepare_split(events, Config(evaluation={"split": "random"})) as prepared:
        assert prepared.ranking.records["ranking"].describe().startswith("factors, because the held-out pairs")
