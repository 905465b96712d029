"""A root, an export and saved models written by cfspark 0.1.0 keep working. `create_format_1.py` creates them."""

import json
import math
import tarfile
from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable

from cfspark import Reader, cli
from cfspark.ml import ALSModel

ORIGINAL_DIRECTORY = "/srv/shop"
ERASED_USER = "u-erased-7731"


@pytest.fixture
def directory(tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.gz")) as archive:
        archive.extractall(tmp_path)
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace(ORIGINAL_DIRECTORY, str(tmp_path)))
    return tmp_path


@pytest.fixture
def expected(directory):
    return json.loads((directory / "expected.json").read_text())


@pytest.fixture
def run_command(directory, capsys):
    def run(*arguments):
        capsys.readouterr()
        exit_code = cli.main([*map(str, arguments), "--config", str(directory / "config.toml")])
        captured = capsys.readouterr()
        assert exit_code == 0, captured.err
        return captured.out

    return run


def read_table(directory, table):
    return pd.DataFrame(pa.table(DeltaTable(directory / "root" / table).scan()).to_pylist())


def read_live_rows(directory, table):
    (release_id,) = read_table(directory, "live")["release_id"]
    rows = read_table(directory, table)
    return rows[rows["release_id"] == release_id]


def count_events(directory):
    """Return the summed value of each (user, item) pair in the live release."""
    rows = read_live_rows(directory, "interactions")
    return Counter({(row.user, row.item): round(math.expm1(row.value)) for row in rows.itertuples()})


def relocate_ledger(directory):
    """Make the ledger name the extracted source files, as if they had been loaded from there."""
    for path in (directory / "root/ledger").glob("*.json"):
        path.write_text(path.read_text().replace(f'"file": "file:{ORIGINAL_DIRECTORY}', f'"file": "file:{directory}'))


def test_export_serves_the_stored_lists(directory, expected):
    reader = Reader(directory / "export")
    assert {user: reader.recommend(user) for user in expected["recommend"]} == expected["recommend"]
    assert reader.similar("i1") == expected["similar"]["i1"]
    folded_in = reader.recommend_from(["i1", "i4"], 3)
    assert folded_in == [pytest.approx(row, abs=1e-4) for row in expected["recommend_from"]]


def test_mlflow_model_serves_the_stored_lists(directory, expected):
    from mlflow.pyfunc import load_model

    model = load_model(str(directory / "model"))
    assert model.predict(pd.DataFrame({"user": list(expected["recommend"])})) == list(expected["recommend"].values())


def test_spark_ml_model_gives_the_stored_predictions(spark, directory, expected):
    pairs = spark.createDataFrame([row[:2] for row in expected["ml_predictions"]], "user long, item long")
    predictions = sorted(ALSModel.load(str(directory / "ml_model")).transform(pairs).collect())
    assert [list(row) for row in predictions] == [pytest.approx(row) for row in expected["ml_predictions"]]


def test_root_can_be_inspected(directory, expected, run_command):
    status = json.loads(run_command("status", "--json"))
    assert (status["date"], status["live"], status["rollback_target"][:10]) == ("2024-03-04", True, "2024-03-03")
    assert all(f"({row['item']})" in run_command("show", "u7") for row in expected["recommend"]["u7"])
    run_command("report", "--output", directory / "report.html")
    assert "Measured for 2024-03-04" in (directory / "report.html").read_text()


def test_root_can_be_exported_over_its_old_export(spark, directory, expected, run_command):
    run_command("export", directory / "export")
    reader = Reader(directory / "export")
    assert {user: reader.recommend(user) for user in expected["recommend"]} == expected["recommend"]


def test_saved_sweep_config_is_valid(directory):
    (best_config,) = (directory / "root/sweeps").glob("*/best.toml")
    assert cli.main(["status", "--config", str(best_config), "--root", str(directory / "root")]) == 0


@pytest.mark.parametrize("source_moved", [False, True])
def test_next_day_counts_each_file_once_and_rolls_back(spark, directory, run_command, source_moved):
    if source_moved:
        (directory / "events/retracted.csv").unlink()
    else:
        relocate_ledger(directory)
    previous_counts = count_events(directory)
    assert previous_counts.total() == 4 * 80 + 2
    new_pairs = [(f"u{user}", f"i{user % 30}") for user in range(40)]
    lines = [f"{user},{item},1,2024-03-05 12:00:00" for user, item in [*new_pairs, (ERASED_USER, "i2")]]
    (directory / "events/2024-03-05.csv").write_text("\n".join(["user,item,value,time", *lines]))

    summary = run_command("run", "--date", "2024-03-05")
    assert count_events(directory) == previous_counts + Counter(new_pairs)
    assert "read = 40 kept" in summary and "1 erased user" in summary

    for expected_date in ("2024-03-04", "2024-03-03"):
        assert run_command("rollback").startswith(expected_date)
        users = set(read_live_rows(directory, "recommendations")["user"])
        assert len(users) == 40 and ERASED_USER not in users
