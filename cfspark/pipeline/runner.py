"""One run: open or resume a release, and run its stages. A finished stage is never repeated."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from cfspark.config import Config
from cfspark.config.run_date import MAX_DAYS_AHEAD, RunDate
from cfspark.data.assignment import allocate_buckets
from cfspark.errors import InputError
from cfspark.ingest.listing import FileInfo, list_files
from cfspark.ingest.loading import load_events
from cfspark.pipeline import stages
from cfspark.pipeline.announcement import announce_release
from cfspark.pipeline.publishing import publish_release
from cfspark.pipeline.reuse import compute_input_digest, copy_stage, find_reusable_release
from cfspark.pipeline.variants import list_arms
from cfspark.reporting.progress import show_progress
from cfspark.schemas.base import compute_digest
from cfspark.schemas.ledger import Load
from cfspark.schemas.releases import LastRun, LoadSummary, Release, StageRecord
from cfspark.storage.lease import PARALLEL_STAGES, lock_root
from cfspark.storage.releases import ReleaseStore, compute_config_digest, dump_config_without_secrets
from cfspark.storage.table_store import TableStore
from cfspark.tracking import Tracker

log = logging.getLogger(__name__)

type Stage = Callable[[TableStore, Release, Config, Tracker], StageRecord]

STAGES: dict[str, Stage] = {
    "ingest": stages.run_ingest_stage,
    "train": stages.run_train_stage,
    "neighbours": stages.run_neighbours_stage,
    "recommend": stages.run_recommend_stage,
}
# The stages that each command needs, in order.
STAGE_DEPENDENCIES = {
    "ingest": ["ingest"],
    "train": ["ingest", "train"],
    "neighbours": ["ingest", "neighbours"],
    "recommend": list(STAGES),
    "publish": list(STAGES),
    "run": list(STAGES),
}
LOADING_COMMANDS = "ingest", "run"
PUBLISHING_COMMANDS = "publish", "run"


@dataclass(frozen=True)
class RunOptions:
    """The flags of a stage command.

    Attributes:
        override_reason: The reason for publishing in spite of a failed check.
        stage_only: Check the release without making it live.
        release: The release to continue, instead of the one that the date and the settings identify.
        wait_seconds: How long to wait for another run that is writing to the root.
    """

    override_reason: str | None = None
    stage_only: bool = False
    release: Release | None = None
    wait_seconds: float = 0


DEFAULT_OPTIONS = RunOptions()


class Pipeline:
    """Builds and publishes the release of one date and one config.

    Args:
        config: The settings.
        run_date: The release's date.
        store: The root.
        tracker: Receives the release's MLflow run.
        default_config: The settings to store as the root's defaults, if they differ from `config`.
    """

    def __init__(
        self,
        config: Config,
        run_date: RunDate,
        store: TableStore,
        tracker: Tracker,
        default_config: Config | None = None,
    ) -> None:
        self._config = config
        self._run_date = run_date
        self._store = store
        self._tracker = tracker
        self._releases = ReleaseStore(store)
        self._stored_config = dump_config_without_secrets(default_config or config)

    def run_command(self, command: str = "run", options: RunOptions = DEFAULT_OPTIONS) -> Release:
        """Run a stage and the unfinished stages before it. Only `LOADING_COMMANDS` look for new files.

        Args:
            command: A key of `STAGE_DEPENDENCIES`.
            options: The command's flags.

        Raises:
            InputError: The settings or the input are wrong.
            LeaseHeldError: Another run is writing to the root.
            ReleaseRefused: The release was built, but not published.
        """
        if self._run_date.day > self._run_date.today + timedelta(MAX_DAYS_AHEAD):
            raise InputError(f"--date {self._run_date.day} is more than a year ahead.")
        if command in PARALLEL_STAGES:
            with lock_root(self._store, options.wait_seconds, [command]):
                release = self._find_resumable_release()
                if release and self._is_ingested(release):
                    self._run_stages(release, command)
                    return release
        with lock_root(self._store, options.wait_seconds):
            release = options.release
            if not release and command not in LOADING_COMMANDS:
                release = self._find_resumable_release()
            release = release or self._open_release()
            self._run_stages(release, command)
            if command in PUBLISHING_COMMANDS:
                self._publish_release(release, options)
            return release

    def _publish_release(self, release: Release, options: RunOptions) -> None:
        store, config, today = self._store, self._config, self._run_date.today
        try:
            with show_progress(store.spark, "publish"):
                publish_release(store, release, today, config.checks, options.override_reason, options.stage_only)
        finally:
            announce_release(store, release, config, self._tracker)

    def _run_stages(self, release: Release, command: str) -> None:
        window_days = self._config.events.window_days
        window = f"{window_days} days" if window_days else "all events"
        log.info("Release %s: %s up to the end of %s (%s)", release.id, window, release.day, self._config.timezone)
        model_arms = [arm for arm in list_arms(self._releases, release, self._config) if arm.release.main_id]
        for name in STAGE_DEPENDENCIES[command]:
            self._run_stage(name, name, release, self._config)
            # The recommend stage writes the lists of all arms to the main release.
            for arm in model_arms if name != "recommend" else []:
                if not self._releases.find_release(arm.release.id):
                    self._releases.write_stage_record(arm.release.id, "release", arm.release)
                self._run_stage(name, f"{name} for variant {arm.name}", arm.release, arm.config)

    def _run_stage(self, name: str, title: str, release: Release, config: Config) -> None:
        if self._releases.read_stage_json(release.id, name):
            return
        start_time = time.time()
        with show_progress(self._store.spark, title):
            input_digest = compute_input_digest(self._store, release, config, name)
            if source_id := find_reusable_release(self._store, name, input_digest):
                log.info("  unchanged since %s, and reused", source_id)
                record = copy_stage(self._store, name, source_id, release.id)
            else:
                record = STAGES[name](self._store, release, config, self._tracker)
        finish_time = time.time()
        record = record.copy_with(seconds=finish_time - start_time, finish_time=finish_time, input_digest=input_digest)
        self._releases.write_stage_record(release.id, name, record)

    def _is_ingested(self, release: Release) -> bool:
        arms = list_arms(self._releases, release, self._config)
        return all(self._releases.read_stage_json(arm.release.id, "ingest") for arm in arms)

    def _find_resumable_release(self) -> Release | None:
        identity = self._run_date.day, compute_config_digest(self._config)
        releases = reversed(self._releases.list_releases())
        return next((release for release in releases if (release.day, release.config_digest) == identity), None)

    def _open_release(self) -> Release:
        config, day, releases = self._config, self._run_date.day, self._releases
        with show_progress(self._store.spark, "load"):
            start_time = time.time()
            ledger = load_events(self._store, config.sources, config.events, self._run_date)
        load_ids = [load.id for load in ledger.loads]
        item_files = [file for table in config.side_tables for file in list_files(self._store.spark, table, str(day))]
        config_digest = compute_config_digest(config)
        release_id = f"{day}-{compute_release_digest(config_digest, load_ids, item_files)}"
        if release := releases.find_release(release_id):
            releases.write_stage_record(release_id, "visit", LastRun(time=time.time(), config=self._stored_config))
            return release
        published_releases = releases.iterate_published_releases(releases.read_live_pointer())
        parent = next((release for release in published_releases if release.day <= day), None)
        new_loads = ledger.select_loads(set(load_ids) - set(parent.load_ids if parent else ())).loads
        releases.write_stage_record(release_id, "load", _summarise_loads(new_loads, time.time() - start_time))
        shares = {name: variant.share for name, variant in config.variants.items()}
        release = Release(
            id=release_id,
            day=day,
            is_complete_day=day < self._run_date.today,
            config=self._stored_config,
            config_digest=config_digest,
            load_ids=load_ids,
            parent_id=parent.id if parent else None,
            variant_buckets=allocate_buckets(shares, parent.variant_buckets if parent else {}),
            item_files_digest=compute_release_digest("", [], item_files),
        )
        releases.write_stage_record(release_id, "release", release)
        return release


def compute_release_digest(config_digest: str, load_ids: Sequence[int], item_files: Sequence[FileInfo]) -> str:
    """Identify a release's inputs. The parent is left out, so that repeating a finished run finds the same release."""
    files: list[dict[str, Any]] = [
        {"name": file.name, "path": file.path, "format": file.format, "size": file.size, "stamp": file.version}
        for file in item_files
    ]
    return compute_digest([config_digest, load_ids, files])


def _summarise_loads(loads: Sequence[Load], seconds: float) -> LoadSummary:
    return LoadSummary(
        read_count=sum(load.read_count for load in loads),
        kept_count=sum(load.kept_count for load in loads),
        duplicate_count=sum(load.duplicate_count for load in loads),
        rejected_counts=sum((Counter(load.rejected_counts) for load in loads), Counter[str]()),
        withdrawn_counts=sum((Counter(load.withdrawn_counts) for load in loads), Counter[str]()),
        seconds=seconds,
    )
