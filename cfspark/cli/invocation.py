"""Resolution of a command's settings, date and root from its arguments."""

import logging
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

lazy from pyspark.sql import SparkSession

from cfspark.cli.arguments import COLUMN_ROLES
from cfspark.cli.demo import get_demo_settings
from cfspark.config import Config, build_config, read_config_file
from cfspark.config.overrides import parse_overrides
from cfspark.config.run_date import RunDate
from cfspark.engine.jvm import get_delta_version
from cfspark.errors import InputError
from cfspark.filesystem import is_under, resolve_location
from cfspark.schemas.releases import Release
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore
from cfspark.tracking import Tracker
lazy from cfspark.engine.session import get_delta_package, start_session
lazy from cfspark.storage.session_settings import pin_session_settings

log = logging.getLogger(__name__)

DEFAULT_ROOT = "cfspark-data"
COMMANDS_WITHOUT_STORED_SETTINGS = "demo", "init", "doctor"
RESUMING_COMMANDS = "train", "neighbours", "recommend", "publish"


@dataclass(frozen=True)
class Invocation:
    """What a command function receives. It passes on only the parts that a callee needs.

    Attributes:
        options: The parsed arguments.
        config: The settings of this command.
        default_config: The settings that later commands inherit: `config` without `--set checks.*`.
        run_date: The date to work on.
        store: The root.
        tracker: The MLflow queue.
    """

    options: Namespace
    config: Config
    default_config: Config
    run_date: RunDate
    store: TableStore
    tracker: Tracker


@contextmanager
def open_invocation(options: Namespace) -> Iterator[Invocation]:
    """Resolve `options`. On exit, wait for MLflow and restore the session's settings.

    Raises:
        InputError: The settings are invalid.
    """
    overrides = _collect_overrides(options)
    base_settings = _read_base_settings(options, overrides)
    if "sources.path" in overrides and len(base_settings.get("sources") or ()) > 1:
        raise InputError(
            f"PATH {overrides['sources.path']} is ambiguous, because {options.config} has several [[sources]]. "
            "Leave it out, or give --set sources.0.path=PATH."
        )
    config = build_config(base_settings, overrides)
    lasting_overrides = {key: value for key, value in overrides.items() if key.partition(".")[0] != "checks"}
    with ExitStack() as stack:
        store = TableStore(config.root, partial(_start_spark, config, stack, options.command in ("run", "demo")))
        _reject_container_paths(store.location, options)
        tracker = Tracker(config.tracking, store.location)
        stack.callback(tracker.close)
        run_date = _resolve_run_date(options, config.timezone, store)
        yield Invocation(options, config, build_config(base_settings, lasting_overrides), run_date, store, tracker)


def _reject_container_paths(root: str, options: Namespace) -> None:
    """YARN deletes a container's working directory at exit, so a command would succeed and lose what it wrote there."""
    if not os.environ.get("CONTAINER_ID", "").startswith("container_"):
        return
    locations = {"root": root, "DEST": vars(options).get("destination"), "--output": vars(options).get("output")}
    for name, location in locations.items():
        if location and is_under(resolve_location(location), os.getcwd()):
            raise InputError(
                f"{name} {location} is in the driver's YARN container, which is deleted when the command ends. "
                "Give a shared location, such as hdfs:///PATH for a root or DEST."
            )


def _collect_overrides(options: Namespace) -> dict[str, Any]:
    flags = {f"sources.{name}": getattr(options, name, None) for name in ("path", *COLUMN_ROLES)}
    flags["root"] = options.root
    overrides = {key: value for key, value in flags.items() if value is not None} | parse_overrides(options.set)
    if options.command == "demo":
        return get_demo_settings() | overrides
    if options.command == "init":
        overrides.setdefault("root", DEFAULT_ROOT)
    return overrides


def _read_base_settings(options: Namespace, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config file's settings, or, for a command without a file or a PATH, those stored in the root."""
    if options.config:
        return read_config_file(options.config)
    if options.command in COMMANDS_WITHOUT_STORED_SETTINGS or "sources.path" in overrides:
        return {}
    root_config = build_config(
        {}, {key: value for key, value in overrides.items() if key.partition(".")[0] in ("root", "spark")}
    )
    with ExitStack() as stack:
        releases = ReleaseStore(TableStore(root_config.root, partial(_start_spark, root_config, stack)))
        if options.command == "publish" and options.release:
            release: Release | None = releases.select_release(options.release)
        else:
            is_publishing = options.command == "publish" or bool(getattr(options, "force", None))
            release = releases.find_default_release(include_unpublished=is_publishing)
        if not release:
            return {}
        if hasattr(options, "path"):
            log.info("Using the settings of %s", release.id)
        return releases.get_last_run(release).config


def _resolve_run_date(options: Namespace, timezone: str, store: TableStore) -> RunDate:
    """Without --date, a stage that continues a release works on the date of the latest one."""
    today = datetime.now(ZoneInfo(timezone)).date()
    day = options.date
    if not day and options.command in RESUMING_COMMANDS and (releases := ReleaseStore(store).list_releases()):
        day = releases[-1].day
    return RunDate(day or today, today, timezone)


def _start_spark(config: Config, stack: ExitStack, record_classes: bool = False) -> SparkSession:
    uses_catalog = bool(config.catalog_schema) or any(table.table for table in (*config.sources, *config.side_tables))
    spark = start_session(config.spark, enable_hive=uses_catalog, record_classes=record_classes)
    if not get_delta_version(spark):
        raise InputError(
            f"Spark has no Delta jars. Submit with --packages {get_delta_package()}, or --jars $(cfspark jars)."
        )
    stack.enter_context(pin_session_settings(spark, config.timezone))
    return spark
