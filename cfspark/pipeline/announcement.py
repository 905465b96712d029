"""A release in other systems: its MLflow run, its version of the registered model, and the catalog's views."""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from cfspark.config import Config, build_config
from cfspark.config.overrides import flatten_settings
from cfspark.reporting.status import STAGE_RECORDS, describe_check_result, get_release_state, get_release_status
from cfspark.schemas.models import TrainRecord
from cfspark.schemas.releases import PublishRecord, Release
from cfspark.storage.catalog import create_live_views
from cfspark.storage.export import write_export
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore
from cfspark.tracking import Run, Tracker
lazy from cfspark.pipeline.outputs import build_export
lazy from cfspark.pyfunc import save_model

LIVE_ALIAS = "live"
RELEASE_TAG = "release"
DOWNLOAD_CHUNK_BYTES = 1 << 24


def announce_release(store: TableStore, release: Release, config: Config, tracker: Tracker) -> None:
    """Report the current state of a checked release. Repeating this repairs an earlier failure.

    Args:
        store: The root.
        release: A release that was published, staged, refused or rolled back.
        config: Supplies `tracking.registered_model` and `catalog_schema`, which apply if the release is live.
        tracker: The MLflow queue.
    """
    status = get_release_status(ReleaseStore(store), release)
    if not status["publish"]:
        return
    _log_release_run(store, release, tracker, get_release_state(status))
    if status["live"] and config.catalog_schema:
        create_live_views(store, config.catalog_schema)
    if status["live"] and config.tracking.registered_model and tracker.uri:
        _register_live_model(store, release, tracker, config.tracking.registered_model)


def _log_release_run(store: TableStore, release: Release, tracker: Tracker, state: str) -> None:
    """Add the checks, the exposure, the validation scores and the stage times to the run that training opened."""
    releases = ReleaseStore(store)
    published = releases.read_stage_record(release.id, "publish", PublishRecord)
    trained = releases.read_stage_record(release.id, "train", TrainRecord)
    metrics = {
        "coverage": published.coverage,
        "concentration": published.concentration,
        "fallback": published.fallback_fraction,
        **{f"seconds.{name}": releases.read_stage_json(release.id, name)["seconds"] for name in STAGE_RECORDS},
        **{f"check.{check.name}": float(check.passed) for check in published.checks if not check.skipped},
    }
    if trained.ranking and trained.ranking.validation:
        metrics |= {f"validation.{name}.ndcg_at_10": ndcg for name, ndcg in trained.ranking.validation.ndcg.items()}
    if published.changes:
        metrics |= {f"overlap.{segment}": overlap.fraction for segment, overlap in published.changes.overlaps.items()}
    tags = {
        RELEASE_TAG: release.id,
        "state": state,
        "went_live": state in ("live", "rolled back"),
        **{f"check.{check.name}": f"{describe_check_result(check)}: {check.detail}" for check in published.checks},
    }
    if trained.reused_from:
        tags["model_reused_from"] = trained.reused_from
    params = flatten_settings(build_config(release.config).model_dump(include={"lists"}))
    tracker.log_run(Run(_get_run_key(release), f"release {release.id}", params=params, metrics=metrics, tags=tags))


def _register_live_model(store: TableStore, release: Release, tracker: Tracker, model_name: str) -> None:
    """Queue making `release` the version of the registered model that has the alias `live`.

    The version holds only tables without user ids, so an erasure need not reach the registry.
    """
    directory = Path(tempfile.mkdtemp(prefix="cfspark-model-"))
    _export_item_tables(store, release, directory / "export")
    tracker.submit_task(_get_run_key(release), partial(_set_live_version, model_name, release.id, directory))


def _get_run_key(release: Release) -> str:
    return f"train-{release.id}"


def _export_item_tables(store: TableStore, release: Release, directory: Path) -> None:
    """The executors write to the root, which they share with the driver, and the driver copies the files."""
    tables, manifest = build_export(store, release)
    tables = {name: rows for name, rows in tables.items() if "user" not in rows.columns and name != "user_factors"}
    scratch = f"scratch/{time.time()}"
    manifest = write_export(store, tables, store.get_path(scratch), manifest.copy_with(tables=list(tables)))
    for table, files in manifest.files.items():
        (directory / table).mkdir(parents=True, exist_ok=True)
        for file in files:
            source_path = store.get_path(f"{scratch}/{table}/{file.name}")
            with (directory / table / file.name).open("wb") as target:
                for offset in range(0, file.size, DOWNLOAD_CHUNK_BYTES):
                    target.write(store.file_system.read_bytes(source_path, DOWNLOAD_CHUNK_BYTES, offset))
    (directory / "manifest.json").write_text(manifest.model_dump_json(), "utf-8")
    store.remove_directory(scratch)


def _set_live_version(model_name: str, release_id: str, directory: Path, client: Any, run_id: str) -> None:
    try:
        try:
            client.create_registered_model(model_name)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
                raise
        versions = client.search_model_versions(f"run_id = '{run_id}'")
        version = next((version for version in versions if version.name == model_name), None)
        if version is None:
            save_model(directory / "export", directory / "model")
            client.log_artifacts(run_id, str(directory / "model"), "model")
            source = f"{client.get_run(run_id).info.artifact_uri}/model"
            version = client.create_model_version(model_name, source, run_id, tags={RELEASE_TAG: release_id})
        client.set_registered_model_alias(model_name, LIVE_ALIAS, version.version)
    finally:
        shutil.rmtree(directory)
