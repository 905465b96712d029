"""Publishing a release and rolling it back. The caller holds the lease."""

import logging
import time
from datetime import date, timedelta

from pyspark.sql import functions as F

from cfspark.config import Checks
from cfspark.errors import InputError, ReleaseRefused
from cfspark.pipeline.validation import validate_release
from cfspark.schemas.releases import LivePointer, Release
from cfspark.storage.erasure import finish_pending_erasure
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore

log = logging.getLogger(__name__)

MAX_POINTER_HISTORY = 100
MAX_NAMED_ITEMS = 30


def publish_release(
    store: TableStore,
    release: Release,
    today: date,
    limits: Checks,
    override_reason: str | None = None,
    stage_only: bool = False,
) -> None:
    """Check a release and make it live, unless it is a backfill.

    Args:
        store: The root.
        release: A release whose other stages have finished.
        today: The current date.
        limits: The thresholds of the checks.
        override_reason: The reason for publishing in spite of a failed check or an earlier rollback.
        stage_only: Run the checks, and leave the live release as it is.

    Raises:
        ReleaseRefused: A check failed, or the release was rolled back.
    """
    start_time = time.time()
    releases = ReleaseStore(store)
    pointer = releases.read_live_pointer()
    live = releases.get_live_release(pointer) if pointer else None
    if live and live.id == release.id:
        return
    if pointer and release.id in pointer.rolled_back_ids and not override_reason:
        raise ReleaseRefused(f"{release.id} was rolled back. To publish it anyway, give --force REASON.")
    finish_pending_erasure(store)
    is_backfill = bool(live and _is_backfill(release.day, live.day, today))
    record = validate_release(store, release, None if is_backfill else pointer, limits, override_reason)
    record = record.copy_with(is_backfill=is_backfill, is_staged=stage_only, seconds=time.time() - start_time)
    releases.write_stage_record(release.id, "publish", record)
    if record.is_refused:
        failures = "; ".join(f"{check.name} ({check.detail})" for check in record.failed_checks)
        state = f"{live.id} stays live" if live else "Nothing is live"
        raise ReleaseRefused(f"{release.id} failed: {failures}. {state}. To publish anyway, give --force REASON.")
    if stage_only:
        return
    if live and is_backfill:
        log.warning("%s is newer and stays live. If its date was a mistake, use `cfspark rollback`.", live.id)
        return
    new_pointer = LivePointer(release_id=release.id)
    if pointer:
        new_pointer = new_pointer.copy_with(
            previous_ids=_trim_history([pointer.release_id, *pointer.previous_ids], release.id),
            rolled_back_ids=_trim_history(pointer.rolled_back_ids, release.id),
        )
    releases.set_live_release(pointer, new_pointer)


def roll_back_release(store: TableStore) -> Release:
    """Make the previous release live again, and return it.

    Raises:
        InputError: There is no retained previous release.
        ReleaseRefused: Its lists have been deleted.
    """
    releases = ReleaseStore(store)
    pointer = releases.read_live_pointer()
    live = releases.get_live_release(pointer)
    target = releases.find_release(pointer.previous_ids[0]) if pointer and pointer.previous_ids else None
    if not pointer or not target:
        raise InputError(f"{live.id} has no earlier release to roll back to.")
    lists = store.read_table("recommendations", target.id)
    if releases.read_stage_json(target.id, "recommend")["rows"] and lists.isEmpty():
        raise ReleaseRefused(f"The lists of {target.id} have been deleted. {live.id} stays live.")
    finish_pending_erasure(store)
    withdrawn_items = store.read_table("catalogue", live.id).where("NOT eligible").select("item", "name", "users")
    returning_items = withdrawn_items.join(lists, "item", "semi").orderBy(F.desc("users"), "item").collect()
    if labels := [f"{row['name']} ({row['item']})" if row["name"] else str(row["item"]) for row in returning_items]:
        named_items = ", ".join(labels if len(labels) <= MAX_NAMED_ITEMS else [*labels[:MAX_NAMED_ITEMS], "..."])
        log.warning("%s recommends %d withdrawn or blocked item(s): %s", target.id, len(labels), named_items)
    rolled_back_ids = _trim_history([live.id, *pointer.rolled_back_ids], target.id)
    new_pointer = LivePointer(
        release_id=target.id, previous_ids=pointer.previous_ids[1:], rolled_back_ids=rolled_back_ids
    )
    releases.set_live_release(pointer, new_pointer)
    return target


def _is_backfill(day: date, live_day: date, today: date) -> bool:
    # A live release with a mistyped future date must not turn every current run into a backfill.
    is_current_run = today - timedelta(1) <= day <= today
    return live_day > day and not (is_current_run and live_day > today)


def _trim_history(release_ids: list[str], live_id: str) -> list[str]:
    return [release_id for release_id in release_ids if release_id != live_id][:MAX_POINTER_HISTORY]
