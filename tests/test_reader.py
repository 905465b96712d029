"""`Reader` and the MLflow model, on an export that is written without Spark."""

import hashlib
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from cfspark import Events, InputError, Lists, Reader
from cfspark.pyfunc import save_model
from cfspark.ranking.recommender import flatten_lists
from cfspark.schemas.export_files import ExportedFile
from cfspark.schemas.exports import Manifest
from tests.ranking.support import END_TIME, fit_test_model, make_trending_events
from tests.support import PROJECT


def write_tables(directory, tables, release_id="test", **details):
    files = {}
    for name, table in tables.items():
        path = directory / name / "part-0.parquet"
        path.parent.mkdir(parents=True)
        pq.write_table(table, path)
        checksum = hashlib.sha256(path.read_bytes()).hexdigest()
        files[name] = [ExportedFile(name=path.name, row_count=len(table), size=path.stat().st_size, sha256=checksum)]
    day = END_TIME.date() - timedelta(1)
    manifest = Manifest(
        release_id=release_id, day=day, file_format="parquet", tables=list(tables), files=files, **details
    )
    (directory / "manifest.json").write_text(manifest.model_dump_json())
    return directory


def write_export(directory, events=None, method="als", skipped_tables=(), **lists):
    snapshot, ranking = fit_test_model()
    recommender = snapshot.build_recommender("ranker", ranking.trees)
    tables = snapshot.tables | {
        "recommendations": flatten_lists(recommender.recommend(snapshot.build_queries(recommender, np.arange(20)))),
        "popular": flatten_lists(recommender.recommend(recommender.build_empty_query())).select(
            ["item", "rank", "score"]
        ),
        "neighbours": pa.table({"item": [1, 1], "neighbour": [3, 2], "rank": [2, 1], "similarity": [0.1, 0.5]}),
    }
    tables = {name: table for name, table in tables.items() if name not in skipped_tables}
    return write_tables(
        directory,
        tables,
        events=Events(**events or {}).model_dump(),
        lists=Lists(**lists).model_dump(),
        model=snapshot.records["factors"].copy_with(settings={"method": method}),
        ranking=ranking.record,
        ranker=ranking.trees,
    )


def get_items(rows):
    return [row["item"] for row in rows]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def reader(export):
    return Reader(export)


@pytest.mark.parametrize("user", [7.0, "7", "7.0", np.int64(7)])
def test_every_spelling_of_an_id_finds_its_rows(reader, user):
    assert reader.recommend(user) == reader.recommend(7)
    assert {row["source"] for row in reader.recommend(user)} == {"ranker"}
    assert reader.recommend_from([user, 12]) == reader.recommend_from([7, 12])


def test_unknown_user_and_unknown_items_get_the_popular_list(reader):
    rows = reader.recommend("unknown")
    assert [row["source"] for row in rows] == ["popular"] * 10
    assert reader.recommend_from([]) == reader.recommend_from(["unknown"]) == reader.recommend(None) == rows
    assert reader.similar("unknown") == [] and [row["neighbour"] for row in reader.similar(1.0)] == [2, 3]


def test_string_is_one_id(reader):
    assert reader.recommend_from("12") == reader.recommend_from([12]) != reader.recommend_from([1, 2])


def test_events_with_times_give_the_stored_list(reader):
    events = make_trending_events().to_pandas()
    for user in range(5):
        history = events[events["user"] == user].drop(columns="user").to_dict("records")
        assert get_items(reader.recommend_from(history)) == get_items(reader.recommend(user))


def test_history_is_aggregated_with_the_event_settings(tmp_path):
    events = {"weights": {"buy": 3}, "half_life_days": 10, "scaling": "linear"}
    reader = Reader(write_export(tmp_path, events, ranking="factors", exclude={"view": "none"}))
    expected = reader.recommend_from({5: 3, 10: 1})
    assert {row["source"] for row in expected} == {"fold-in"}
    assert reader.recommend_from([5, 10, 5, 5]) == expected
    aged = [{"item": 5, "type": "buy", "value": 2, "time": END_TIME - timedelta(10)}, 10]
    assert reader.recommend_from(aged) == [pytest.approx(row) for row in expected]
    assert 5 in get_items(reader.recommend_from([{"item": 5, "type": "view"}], 150))
    assert 5 not in get_items(reader.recommend_from([{"item": 5, "type": "buy"}], 150))


@pytest.mark.parametrize(
    "event", [{"sku": 1}, {"item": 1, "time": "soon"}, {"item": 1, "value": "many"}, {"item": 1, "value": np.inf}]
)
def test_malformed_event_is_rejected(reader, event):
    with pytest.raises(InputError, match="The event"):
        reader.recommend_from([event])


def test_sgd_model_serves_stored_lists_but_no_fold_in(tmp_path):
    reader = Reader(write_export(tmp_path, method="sgd"))
    assert len(reader.recommend(7)) == 10
    with pytest.raises(InputError, match="sgd"):
        reader.recommend_from([1])


def test_fold_in_replaces_its_users_lists_and_must_match_the_release(export, reader, tmp_path):
    row = {"item": 5, "rank": 1, "score": 0.5, "source": "ranker", "variant": "b"}
    tables = {"recommendations": pa.Table.from_pylist([{"user": user} | row for user in ("7", "999.00")])}
    folded = Reader(export, fold_in=write_tables(tmp_path / "same", tables))
    assert folded.recommend(7) == folded.recommend("999") == [row] and folded.recommend(8) == reader.recommend(8)
    with pytest.raises(InputError, match="made from release other, but .* holds test"):
        Reader(export, fold_in=write_tables(tmp_path / "other", tables, "other"))
    with pytest.raises(InputError, match="not written by `cfspark fold-in"):
        Reader(export, fold_in=export)


def test_export_without_user_tables_serves_default_lists_and_histories(reader, tmp_path):
    item_reader = Reader(write_export(tmp_path, skipped_tables=["recommendations"]))
    assert item_reader.recommend(7) == reader.recommend("unknown")
    assert item_reader.recommend_from([1, 6]) == reader.recommend_from([1, 6])


def test_mlflow_model_accepts_each_input_and_carries_its_code(export, reader, tmp_path):
    from mlflow.pyfunc import load_model

    save_model(export, tmp_path / "model")
    model = load_model(str(tmp_path / "model"))
    assert model.predict(pd.DataFrame({"user": [7, None]})) == [reader.recommend(7), reader.recommend(None)]
    assert model.predict(pd.DataFrame({"item": [1]})) == [reader.similar(1)]
    assert model.predict(pd.DataFrame({"items": [[1, 6], "12"]})) == [
        reader.recommend_from([1, 6]),
        reader.recommend_from([12]),
    ]
    assert model.predict(pd.DataFrame({"user": [7]}), {"n": 3, "placement": "lists"}) == [reader.recommend(7, 3)]
    metadata = yaml.safe_load((tmp_path / "model/MLmodel").read_text())
    assert metadata["signature"]["inputs"] and metadata["saved_input_example_info"]
    assert "cfspark" not in (tmp_path / "model/requirements.txt").read_text()
    assert (tmp_path / "model/code/cfspark/reader.py").exists()


def test_reader_imports_neither_spark_nor_the_booster(export):
    program = (
        "import sys; from cfspark.pyfunc import _load_pyfunc; _load_pyfunc(sys.argv[1]).predict({'items': [[1]]}); "
        "print(sorted({'pyspark', 'xgboost', 'mlflow', 'deltalake', 'optuna'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, export], cwd=PROJECT, text=True).strip() == "[]"
