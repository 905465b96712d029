import os
import tempfile

import pytest

from cfspark.engine.session import start_session
from tests.support import CliHarness

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(scope="session")
def spark():
    with tempfile.TemporaryDirectory() as scratch_directory:
        properties = {
            "spark.master": "local[2]",
            "spark.driver.memory": "4g",
            "spark.driver.maxResultSize": "8m",  # fails a test that collects anything large
            "spark.local.dir": scratch_directory,
            "spark.sql.warehouse.dir": f"{scratch_directory}/warehouse",
            "spark.sql.shuffle.partitions": "2",
            "spark.sql.session.timeZone": "UTC",
            "spark.sql.codegen.cache.maxEntries": "5000",  # the tests repeat the same queries
            "spark.executorEnv.OPENBLAS_NUM_THREADS": "8",  # workers must lower it
        }
        session = start_session(properties)
        yield session
        session.stop()


@pytest.fixture
def harness(spark, tmp_path, capsys):
    return CliHarness(tmp_path, capsys)
