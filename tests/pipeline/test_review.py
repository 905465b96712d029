"""Staging, comparing, reusing, testing and serving releases, through the command line."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from urllib.request import Request, urlopen

import pandas as pd
import pyarrow.parquet as pq
import pytest

from cfspark import Reader
from tests.support import group_lists, make_date, wait_until


def write_catalogue(harness):
    path = harness.directory / "items.csv"
    path.write_text("id,name,genre\n" + "".join(f"i{item},Film number {item},g{item % 3}\n" for item in range(30)))
    harness.settings |= {"items.path": str(path), "items.group": "genre", "lists.ranking": "factors"}


def open_tracking_client(harness):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{harness.root}/mlflow.db")


@pytest.mark.integration
def test_rule_change_is_staged_without_training_compared_published_and_rolled_back(spark, harness):
    write_catalogue(harness)
    harness.settings |= {"tracking.enabled": True, "tracking.registered_model": "films", "catalog_schema": "review"}
    harness.settings |= {"placements.again.kind": "buy_again", "placements.related.kind": "similar_items"}
    harness.write_daily_events(1, 2)
    harness.run_pipeline(2)
    first_id, first_lists = harness.get_live_release_id(), harness.read_lists()
    blocked_item = harness.read_table("recommendations")["item"].mode()[0]
    label = f"Film number {blocked_item[1:]} ({blocked_item})"
    client = open_tracking_client(harness)

    def get_served_state():
        version = client.get_model_version_by_alias("films", "live")
        return version.tags["release"], group_lists(spark.table("review.recommendations"))

    output = harness.run_pipeline(2, "--no-publish", "--set", f"lists.blocked=['{blocked_item}']")
    staged_id = harness.get_status()["latest_attempt"]["release_id"]
    assert f"{staged_id} (staged)" in output and f"train from {first_id}" in output and "iteration 1," not in output
    assert get_served_state() == (first_id, first_lists)
    factors = [harness.read_table("item_factors", release_id).sort_values("id") for release_id in (first_id, staged_id)]
    assert factors[0]["factors"].tolist() == factors[1]["factors"].tolist()

    diff = [" ".join(line.split()) for line in harness("diff").splitlines()]
    list_count = sum(blocked_item in items for items in first_lists.values())
    assert f'lists.blocked [] ["{blocked_item}"]' in diff and f"{label} {list_count} 0" in diff
    assert f"Without new events 40 {1 - list_count / 120:.0%}" in diff
    user = next(user for user, items in first_lists.items() if blocked_item in items)
    assert harness("diff", first_id, staged_id, "--user", user).count(" new") == 1
    assert label in harness("show", user) and label not in harness("show", user, "--release", staged_id)
    assert "related for Film number 7 (i7)" in harness("show", "--item", "number 7", "--placement", "related")
    assert "Like Film number 7 (i7)" in harness("show", "--item", "FILM number 7")
    assert "No finished release matches 2024-03-01" in harness("status", "--date", make_date(1), expected_exit_code=2)
    harness("report", "--release", staged_id, "--output", harness.directory / "report.html")
    page = (harness.directory / "report.html").read_text()
    assert all(
        text in page
        for text in (f"Change since {first_id}", label, "Exposure by group", "Placement again", "lists.blocked")
    )

    harness("publish", "--release", staged_id)
    assert get_served_state() == (staged_id, harness.read_lists()) and harness.read_lists() != first_lists
    assert label in harness("rollback")
    assert get_served_state() == (first_id, first_lists) and len(client.search_model_versions()) == 2
    runs = {
        run.data.tags["release"]: run.data
        for run in client.search_runs([client.get_experiment_by_name("cfspark").experiment_id])
    }
    assert {release_id: data.tags["state"] for release_id, data in runs.items()} == {
        first_id: "live",
        staged_id: "rolled back",
    }
    assert {"coverage", "seconds.train", "check.overlap"} <= runs[staged_id].metrics.keys()

    (model_directory,) = harness.root.glob(
        f"mlflow-artifacts/{client.get_model_version('films', 1).run_id}/artifacts/model"
    )
    manifest_path = model_directory / "data/export/manifest.json"
    manifest = json.loads(manifest_path.read_text())
    assert not {"recommendations", "user_factors", "again"} & {path.name for path in manifest_path.parent.rglob("*")}
    for table, files in manifest["files"].items():
        paths = [manifest_path.parent / table / file["name"] for file in files]
        expected = [(pq.read_metadata(path).num_rows, sha256(path.read_bytes()).hexdigest()) for path in paths]
        assert [(file["rows"], file["sha256"]) for file in files] == expected != []
    assert len(Reader(manifest_path.parent).recommend_from(["i1", "i4"], 2)) == 2


@pytest.mark.integration
def test_variants_share_stages_split_users_and_are_evaluated(harness):
    write_catalogue(harness)
    harness.settings |= {
        "variants.short.share": 0.3,
        "variants.short.lists.n": 2,
        "variants.small.share": 0.3,
        "variants.small.model.rank": 2,
    }
    harness.write_daily_events(1, 2)
    output = harness.run_pipeline(2)
    assert output.count("and reused") == 2 and "for variant short" not in output  # `small` reuses ingest and neighbours
    release_id, lists = harness.get_live_release_id(), harness.read_table("recommendations")
    variants = lists.groupby("user")["variant"].agg(set).map(lambda names: names.pop() if len(names) == 1 else None)
    assert set(variants) == {"control", "short", "small"} and len(variants) == 40
    assert lists.groupby("user").size().to_dict() == variants.map({"control": 3, "short": 2, "small": 3}).to_dict()
    for variant, model_id in (("short", release_id), ("small", f"{release_id}.small")):
        users, items = (
            harness.read_table(name, model_id).set_index("id")["factors"] for name in ("user_factors", "item_factors")
        )
        rows = lists[lists["variant"] == variant]
        expected = [
            pd.Series(users[user]) @ pd.Series(items[item])
            for user, item in zip(rows["user"], rows["item"], strict=True)
        ]
        assert rows["score"].tolist() == pytest.approx(expected, abs=1e-3)

    # Only the users of `small` follow their list.
    first_items = lists[lists["rank"] == 1].set_index("user")["item"]
    rows = [
        (user, first_items[user] if name == "small" else "other", 1, make_date(3)) for user, name in variants.items()
    ]
    harness.write_events("later.csv", rows)
    report = {tuple(line.split()[:2]): line.split()[2:4] for line in harness("evaluate", "--live").splitlines()}
    for variant, count in variants.value_counts().items():
        assert report["recommendations", variant] == [str(count), "100.0%" if variant == "small" else "0.0%"]

    harness("fold-in", harness.directory / "fold-in", "--date", make_date(3))
    new_lists = pd.read_parquet(harness.directory / "fold-in/recommendations")
    assert (
        new_lists.groupby(["user", "variant"]).size().to_dict() == lists.groupby(["user", "variant"]).size().to_dict()
    )


@pytest.mark.slow
def test_registered_model_is_served_without_spark_or_cfspark(harness):
    harness.settings |= {"tracking.enabled": True, "tracking.registered_model": "films"}
    harness.write_daily_events(1, 2)
    harness.run_pipeline(2)
    (requirements,) = harness.root.glob("mlflow-artifacts/*/artifacts/model/requirements.txt")
    uv, environment_directory = Path(sys.executable).with_name("uv"), harness.directory / "env"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, environment_directory], check=True)
    subprocess.run(
        [uv, "pip", "install", "-q", "--python", environment_directory / "bin/python", "-r", requirements], check=True
    )
    assert not [*environment_directory.glob("lib/*/site-packages/*spark*")]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "PATH": f"{environment_directory}/bin:/usr/bin:/bin",
        "MLFLOW_TRACKING_URI": f"sqlite:///{harness.root}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/films@live",
        "--env-manager",
        "local",
        "-h",
        "127.0.0.1",
        "-p",
        str(port),
    ]

    def check_health():
        assert server.poll() is None
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/ping"):
            return True

    with subprocess.Popen(command, env=environment, cwd=harness.directory, start_new_session=True) as server:
        try:
            wait_until(check_health)
            body = json.dumps({"dataframe_records": [{"items": ["i1", "i4"]}], "params": {"n": 2}}).encode()
            with urlopen(
                Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"})
            ) as response:
                (rows,) = json.load(response)["predictions"]
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    expected = Reader(requirements.parent / "data/export").recommend_from(["i1", "i4"], 2)
    assert [row["item"] for row in rows] == [row["item"] for row in expected] != []
