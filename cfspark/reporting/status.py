"""The status of a release, as JSON values and as text. On a local root this does not start Spark."""

import time
from typing import Any

from cfspark.reporting.text import format_counts, format_table
from cfspark.schemas.models import SIDE_COEFFICIENTS, TrainRecord
from cfspark.schemas.releases import CheckResult, IngestRecord, LoadSummary, PublishRecord, Release
from cfspark.storage.releases import ReleaseStore

type Status = dict[str, Any]  # the output of `status --json`

STAGE_RECORDS = "load", "ingest", "train", "neighbours", "recommend", "publish"
RESULT_TABLES = {"recommend": "recommendations", "neighbours": "neighbours"}


def get_release_status(releases: ReleaseStore, release: Release) -> Status:
    """Return the state of `release` and its stage records. An unfinished stage has None."""
    pointer = releases.read_live_pointer()
    is_live = bool(pointer and pointer.release_id == release.id)
    return {
        "release_id": release.id,
        "date": str(release.day),
        "root": releases.store.location,
        "live": is_live,
        "age_hours": (time.time() - release.creation_time) / 3600,
        "rolled_back": pointer.rolled_back_ids if pointer else [],
        "parent": release.parent_id,
        "rollback_target": next(iter(pointer.previous_ids), None) if pointer and is_live else None,
        **{name: releases.read_stage_json(release.id, name) for name in STAGE_RECORDS},
    }


def get_root_status(releases: ReleaseStore, release: Release) -> Status:
    """Return the status of `release`, with that of the latest release under `latest_attempt` if it differs."""
    latest = releases.list_releases()[-1]
    latest_status = get_release_status(releases, latest) if latest.id != release.id else None
    return get_release_status(releases, release) | {"latest_attempt": latest_status}


def format_summary(status: Status) -> str:
    """Return the table that a run prints."""
    load = LoadSummary.model_validate(status["load"])
    rejected = format_counts(load.rejected_counts, "rejected")
    row_counts = (
        f"{load.read_count:,} read = {load.kept_count:,} kept + {load.duplicate_count:,} duplicate + {rejected}"
    )
    rows = [
        ("Release", f"{status['release_id']} ({get_release_state(status)}), {status['age_hours']:.1f} hours old"),
        ("New rows" if status["parent"] else "Rows", row_counts),
    ]
    if load.withdrawn_counts:
        rows.append(("Withdrawn", format_counts(load.withdrawn_counts, "earlier events stopped counting")))
    if status["ingest"] and (id_counts := IngestRecord.model_validate(status["ingest"]).id_counts):
        rows.append(("No events", ", ".join(counts.describe_unknown_ids(table) for table, counts in id_counts.items())))
    if status["train"]:
        rows.append(("Data", "{users:,} users, {items:,} items, {pairs:,} pairs".format(**status["train"]["size"])))
        trained = TrainRecord.model_validate(status["train"])
        rows.append(("Model", describe_model(trained)))
        if trained.ranking:
            rows.append(("Ranking", trained.ranking.describe()))
    if reused := [name for name in STAGE_RECORDS if status[name] and status[name].get("reused_from")]:
        rows.append(("Reused", ", ".join(f"{name} from {status[name]['reused_from']}" for name in reused)))
    if results := [f"{status[stage]['rows']:,} {table}" for stage, table in RESULT_TABLES.items() if status[stage]]:
        rows.append(("Results", ", ".join(results)))
    if status["publish"]:
        rows.append(("Checks", _summarise_checks(PublishRecord.model_validate(status["publish"]))))
    rows.append(
        ("Seconds", ", ".join(f"{name} {status[name]['seconds']:.1f}" for name in STAGE_RECORDS if status[name]))
    )
    return format_table([*rows, ("Tables", status["root"])])


def format_root_status(status: Status) -> str:
    """Return the output of `cfspark status`."""
    checks = PublishRecord.model_validate(status["publish"]).checks if status["publish"] else []
    sections = [
        format_summary(status),
        format_table((describe_check_result(check), check.name, check.detail) for check in checks),
        f"Rollback target: {status['rollback_target'] or 'none'}",
    ]
    if status["latest_attempt"]:
        sections.append(f"Latest attempt\n{format_summary(status['latest_attempt'])}")
    return "\n\n".join(sections)


def describe_check_result(check: CheckResult) -> str:
    """Return `ok`, `skipped` or `FAILED`."""
    if check.skipped:
        return "skipped"
    return "ok" if check.passed else "FAILED"


def describe_model(record: TrainRecord) -> str:
    """Return one line on a release's factorisation."""
    parts = [record.method, f"rank {record.rank}"]
    if record.objective.kind == "implicit":
        parts.append(f"alpha {record.objective.alpha:.3g}")
    start = "warm" if record.warm_start_id else "cold"
    parts.append(f"lambda {record.objective.reg:.3g}")
    for name in SIDE_COEFFICIENTS:
        if value := getattr(record.objective, name):
            parts.append(f"{name} {value:.3g}")
    parts.append(f"{len(record.losses)} iterations from a {start} start")
    if record.temporal:
        parts.append(record.temporal.describe_validation())
    return ", ".join(parts)


def get_release_state(status: Status) -> str:
    """Return `live`, `rolled back`, `refused`, `staged`, `backfill`, `superseded` or `not live`."""
    if status["live"]:
        return "live"
    if status["release_id"] in status["rolled_back"]:
        return "rolled back"
    if not status["publish"]:
        return "not live"
    published = PublishRecord.model_validate(status["publish"])
    states = {"refused": published.is_refused, "staged": published.is_staged, "backfill": published.is_backfill}
    return next((state for state, applies in states.items() if applies), "superseded")


def _summarise_checks(record: PublishRecord) -> str:
    skipped_count = sum(check.skipped for check in record.checks)
    if record.failed_checks:
        summary = "FAILED " + "; ".join(f"{check.name}: {check.detail}" for check in record.failed_checks)
    elif skipped_count:
        summary = f"{len(record.checks) - skipped_count} passed, {skipped_count} skipped"
    else:
        summary = f"all {len(record.checks)} passed"
    return f"{summary} (forced: {record.override_reason})" if record.override_reason else summary
