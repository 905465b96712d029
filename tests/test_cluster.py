"""Real spark-submit, with executors in processes of their own."""

import pytest

from tests.support import PROJECT, make_date, run_spark_submit

KILL_AN_EXECUTOR = """
import os, signal, subprocess, sys
from cfspark import Compute, Model, factorise
from cfspark.engine.session import start_session

spark = start_session()
if sys.argv[1:]:
    spark.sparkContext.setCheckpointDir(sys.argv[1])
pairs = spark.range(3000, numPartitions=4).selectExpr("id % 301 user", "pmod(hash(id), 50) item")

def kill_executor(iteration, _):
    if iteration == 6:
        pattern = f"CoarseGrainedExecutorBackend.*{spark.sparkContext.applicationId}"
        os.kill(int(subprocess.check_output(["pgrep", "-f", pattern]).split()[0]), signal.SIGKILL)
        print("killed")

settings, compute = Model(rank=8, iterations=8, tolerance=0), Compute(blocks=4)
baseline = sorted(factorise(pairs, settings, compute=compute).users.collect())
recovered = sorted(factorise(pairs, settings, compute=compute, progress=kill_executor).users.collect())
print("same" if baseline == recovered else "different")
"""


@pytest.mark.integration
def test_jobs_on_a_cluster_give_the_lists_of_a_local_run(harness):
    harness.write_daily_events(1)
    harness.settings["compute.blocks"] = 3
    _, *arguments = harness.build_arguments("run", harness.events, "--date", make_date(1))
    assert "(live)" in run_spark_submit(PROJECT / "jobs/run.py", *arguments)
    cluster_lists = harness.read_lists()
    harness.root = harness.directory / "local"
    harness.run_pipeline(1)
    assert cluster_lists == harness.read_lists() and len(cluster_lists) == 40


@pytest.mark.slow
@pytest.mark.parametrize("use_checkpoints", [False, True])
def test_training_survives_a_killed_executor(tmp_path, use_checkpoints):
    (script := tmp_path / "kill.py").write_text(KILL_AN_EXECUTOR)
    arguments = [tmp_path / "scratch"] if use_checkpoints else []
    assert run_spark_submit(script, *arguments).split()[-2:] == ["killed", "same"]
