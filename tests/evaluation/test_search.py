from datetime import UTC, date, datetime, timedelta

import pytest

from cfspark import Config, InputError, sweep
from cfspark.data.side_information import SideInformation
from cfspark.data.splits import split_events
from cfspark.data.timeline import Timeline
from cfspark.evaluation.search_space import build_half_life_space, is_at_boundary, validate_grid
from tests.support import make_clustered_matrix, to_pair_frame

NOW = datetime(2025, 1, 1, tzinfo=UTC)


@pytest.fixture(scope="module")
def events(spark):
    return to_pair_frame(spark, make_clustered_matrix(120, 60)).coalesce(1).cache()


@pytest.mark.parametrize(
    "grid",
    [
        {"lists.n": [5, 9]},
        {"lists.explain": [1]},
        {"model.warm_start": [True]},
        {"neighbours.k": [5]},
        {"model.holdout": [0.1]},
        {"model.bias_reg": [1]},
        {"compute.blocks": [1]},
    ],
)
def test_key_without_effect_is_rejected(grid):
    with pytest.raises(InputError, match=f"cannot vary {next(iter(grid))}"):
        validate_grid(Config(sweep={"grid": grid}), SideInformation())


def test_default_space_has_half_lives_only_where_events_have_times():
    timeline = Timeline({date(2024, 1, 1) + timedelta(day): 50 for day in range(80)}, 4000, NOW, "UTC")
    assert build_half_life_space(Config(), timeline) == {"events.half_life_days": [None, 40, 10]}
    assert build_half_life_space(Config(events={"half_life_days": 6}), timeline) == {
        "events.half_life_days": [2, 6, 18]
    }
    assert build_half_life_space(Config(), Timeline({}, 0, NOW, "UTC")) == {}


def test_boundary_is_reported_only_where_the_key_allows_further_values():
    assert is_at_boundary(Config(), "model.reg", 10, [1, 10])
    assert not is_at_boundary(Config(), "lists.blend", 1, [0, 1])
    assert not is_at_boundary(Config(), "model.reg", 3, [1, 3, 10])


def test_sweep_with_folds_confirms_on_the_first_fold_and_reports_an_improvement(events):
    grid = {"model.rank": [3], "lists.blend": [0, 0.2], "neighbours.k": [20]}
    config = Config(model={"rank": 1}, evaluation={"split": "folds"}, sweep={"grid": grid})
    result = sweep(events, config)
    first_fold = split_events(events, config.evaluation, NOW)[0]
    best_scores, current_scores = result.confirmed.scores["model"]["all"], result.current["all"]
    assert best_scores["users"] == current_scores["users"] == first_fold.test.select("user").distinct().count()
    assert result.difference.mean == pytest.approx(best_scores["ndcg"] - current_scores["ndcg"])
    assert result.improves


def test_tpe_search_prunes_resumes_and_reports_no_improvement(events):
    config = Config(model={"rank": 3}, sweep={"trials": 12, "grid": {"model.reg": [1, 10_000], "model.nu": [0, 1]}})
    result = sweep(events, config)
    assert len(result.results) == 12 and any(trial.pruned for trial in result.results)
    assert result.config.model.reg == result.best.params["model.reg"] < 1000
    assert not result.improves

    new_results = []
    resumed = sweep(events, config, finished=result.results[:10], on_result=new_results.append)
    assert len(new_results) == 2 and resumed.results == result.results[:10] + new_results
