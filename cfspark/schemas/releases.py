"""The records in `releases/ID/` that do not describe a model, and the row of the `live` table."""

import datetime
import time
from typing import Any

from cfspark.schemas import FORMAT_VERSION
from cfspark.schemas.base import Record, declare_key


class Release(Record):
    """`release.json`: the inputs of one run. Its results are the rows with this `release_id` in each table."""

    id: str = declare_key("id")
    day: datetime.date = declare_key("date")
    is_complete_day: bool = declare_key("complete_day")  # `day` had ended when the run started
    config: dict[str, Any] = declare_key("config")
    config_digest: str = declare_key("config_digest")
    load_ids: list[int] = declare_key("loads")
    parent_id: str | None = declare_key("parent")
    item_files_digest: str = declare_key("files_digest", default="")  # of the item and user files
    variant_buckets: dict[str, list[tuple[int, int]]] = declare_key("variants", default={})  # see data.assignment
    main_id: str | None = declare_key("variant_of", default=None)  # set if this holds a variant's models
    creation_time: float = declare_key("created", default_factory=time.time)
    format_version: int = declare_key("format", default=FORMAT_VERSION)


class LoadSummary(Record):
    """`load.json`: the rows of the loads that the release's parent had not seen."""

    read_count: int = declare_key("read")
    kept_count: int = declare_key("kept")
    duplicate_count: int = declare_key("duplicate")
    rejected_counts: dict[str, int] = declare_key("rejected")
    withdrawn_counts: dict[str, int] = declare_key("withdrawn", default={})  # earlier events that stopped counting
    seconds: float = declare_key("seconds")


class LastRun(Record):
    """`visit.json`: when a run last opened an existing release, and with which settings."""

    time: float = declare_key("at")
    config: dict[str, Any] = declare_key("config")


class DropMarker(Record):
    """`dropped.json`: `maintain` has started to delete the release."""

    time: float = declare_key("at")


class StageRecord(Record):
    """The record that marks a stage as finished. The pipeline fills in these fields."""

    seconds: float = declare_key("seconds", default=0)
    finish_time: float = declare_key("finished", default=0)
    input_digest: str | None = declare_key("input_digest", default=None)
    reused_from: str | None = declare_key("reused_from", default=None)  # the release that computed the results


class DailyVolume(Record):
    """The events of one day. Events without times have no user count."""

    event_count: int = declare_key("events")
    user_count: int | None = declare_key("users", default=None)


class IdCounts(Record):
    """The distinct ids in the item, user or friend file, and how many of them occur in no event."""

    id_count: int = declare_key("ids")
    unknown_count: int = declare_key("unknown")

    def describe_unknown_ids(self, table: str) -> str:
        return f"{self.unknown_count:,} of {self.id_count:,} ids in [{table}]"


class IngestRecord(StageRecord):
    """`ingest.json`."""

    row_count: int = declare_key("rows")
    pair_count: int = declare_key("pairs")
    eligible_item_count: int = declare_key("eligible_items")
    event_counts: dict[str, int] = declare_key("volumes")  # by ISO date
    # By source location, then by ISO date. The location "" is the total of all sources.
    source_volumes: dict[str, dict[str, DailyVolume]] = declare_key("source_volumes", default={})
    events_version: int = declare_key("events_version")
    id_counts: dict[str, IdCounts] = declare_key("side_files", default={})  # by config section
    state_digest: str | None = declare_key("state_digest", default=None)  # see pipeline.interactions


class CheckResult(Record):
    """The outcome of one release check. A skipped check never refuses a release, so it has `passed` set."""

    name: str = declare_key("name")
    passed: bool = declare_key("passed")
    detail: str = declare_key("detail")
    skipped: bool = declare_key("skipped", default=False)


class SegmentOverlap(Record):
    """The fraction of their list items that some users keep from one release to another."""

    user_count: int = declare_key("users")
    fraction: float = declare_key("overlap")


class ItemChange(Record):
    """In how many sampled lists an item appears in two releases."""

    item: str = declare_key("item")
    name: str | None = declare_key("name")
    old_count: int = declare_key("before")
    new_count: int = declare_key("after")


class ListChanges(Record):
    """How the sampled lists differ from those of another release."""

    old_release_id: str = declare_key("since")
    overlaps: dict[str, SegmentOverlap] = declare_key("overlaps")  # `active` and `idle` users
    gains: list[ItemChange] = declare_key("gains")
    losses: list[ItemChange] = declare_key("losses")


class GroupExposure(Record):
    """An item group's fraction of the sampled list slots, and of all user-item pairs."""

    group: str = declare_key("group")
    slot_fraction: float = declare_key("slots")
    pair_fraction: float = declare_key("pairs")


class PublishRecord(Record):
    """`publish.json`: the checks, and the exposure metrics of the checked lists."""

    checks: list[CheckResult] = declare_key("checks")
    override_reason: str | None = declare_key("override")
    is_backfill: bool = declare_key("backfill")
    is_staged: bool = declare_key("staged", default=False)  # checked, and not made live
    changes: ListChanges | None = declare_key("changes", default=None)
    group_exposure: list[GroupExposure] = declare_key("groups", default=[])
    concentration: float = declare_key("concentration")
    coverage: float = declare_key("coverage")
    fallback_fraction: float = declare_key("fallback")
    # The latest day whose volume was accepted. The next release's volume baseline ends there.
    baseline_day: datetime.date | None = declare_key("baseline_day", default=None)
    seconds: float = declare_key("seconds")

    @property
    def failed_checks(self) -> list[CheckResult]:
        return [check for check in self.checks if not check.passed]

    @property
    def is_refused(self) -> bool:
        return bool(self.failed_checks) and not self.override_reason


class LivePointer(Record):
    """The only row of the `live` table. Both lists start with the latest release."""

    release_id: str = declare_key("release_id")
    previous_ids: list[str] = declare_key("previous", default=[])
    rolled_back_ids: list[str] = declare_key("rolled_back", default=[])
    update_time: float = declare_key("moved_at", default_factory=time.time)
