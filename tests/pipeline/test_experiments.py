"""The `evaluate` and `sweep` commands, with MLflow."""

import tomllib

import pytest
from mlflow import MlflowClient

from cfspark.evaluation.parallel import ParallelTrialRunner


def read_runs(harness):
    client = MlflowClient(f"sqlite:///{harness.root}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("cfspark").experiment_id])


@pytest.mark.integration
def test_interrupted_default_sweep_resumes_and_is_tracked(harness, monkeypatch):
    harness.write_daily_events(*range(1, 9))
    harness.settings |= {"tracking.enabled": True}
    batches, run_trials = [], ParallelTrialRunner.run_trials

    def interrupt_third_batch(self, configs):
        batches.append(configs)
        if len(batches) == 3:
            raise KeyboardInterrupt
        return run_trials(self, configs)

    monkeypatch.setattr(ParallelTrialRunner, "run_trials", interrupt_third_batch)
    monkeypatch.setattr("cfspark.evaluation.search.build_factor_space", lambda *_: {"model.reg": [3, 30]})
    harness.run_pipeline(8, command="sweep", expected_exit_code=130)
    report = harness.run_pipeline(8, "--output", harness.directory / "best.toml", command="sweep")
    assert "resuming after 2 trials" in report and "edge of the range" in report
    assert "paired difference" in report and "Keep the current config" in report and "Run it" not in report

    client, runs = read_runs(harness)
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert len(children) == 6 and {run.info.status for run in runs} == {"FINISHED"}
    assert len({run.data.params.get("events.half_life_days") for run in children}) == 3
    assert {file.path for file in client.list_artifacts(parent.info.run_id)} == {
        "best.toml",
        "convergence.png",
        "heat_map.png",
    }
    assert {"test.ndcg_at_10", "test.current.ndcg_at_10", "test.difference_error"} <= parent.data.metrics.keys()
    best = max(children, key=lambda run: run.data.metrics["ndcg_at_10"])
    best_settings = tomllib.loads((harness.directory / "best.toml").read_text())
    assert best_settings["model"]["reg"] == float(best.data.params["model.reg"])
    assert len(client.get_metric_history(best.info.run_id, "loss")) > 1

    assert "trending" in harness.run_pipeline(8, command="evaluate")
    (evaluation,) = (run for run in read_runs(harness)[1] if run.info.run_name.startswith("evaluate"))
    assert float(evaluation.data.params["model.alpha"]) > 0 and float(evaluation.data.params["model.reg"]) > 0
    assert "trending.ndcg_at_10" in evaluation.data.metrics


def test_failed_trial_is_reported_and_the_others_continue(harness):
    harness.write_events(
        "ratings.csv",
        [(user, item, 1 + (user + item) % 5) for user in range(30) for item in range(12)],
        "user,item,value",
    )
    harness.settings |= {"events.kind": "ratings", "model.method": "sgd"}
    report = harness.run_pipeline(4, "--set", "sweep.grid.model.learning_rate=[1000, 0.01]", command="sweep")
    assert "learning_rate=1000: failed: InputError" in report and "Best: learning_rate=0.01" in report
    assert "Test rmse: best trial" in report
