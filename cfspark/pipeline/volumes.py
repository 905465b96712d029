"""Daily event volumes, and the check that compares the latest day with its baseline."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from statistics import median

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Source
from cfspark.config.run_date import get_end_of_day
from cfspark.schemas.releases import CheckResult, DailyVolume
from cfspark.storage.ledger import Ledger
from cfspark.storage.small_frames import create_small_frame

type Volumes = dict[str, dict[str, DailyVolume]]  # by source location, then by ISO date

ALL_SOURCES = ""
HISTORY_DAYS = 36  # the latest week, and the same weekdays in the four weeks before it
BASELINE_WEEKS = 4
BASELINE_DAYS = 6  # used until a weekday has occurred before
MIN_BASELINE_COUNT = 20  # a day that usually has fewer events or users may well have none
MIN_LOAD_DAYS = 7  # events without times are checked once this many days have had a load


@dataclass(frozen=True)
class VolumeAssessment:
    """The `volume` check, and whether no day of the latest week was too low."""

    result: CheckResult
    is_week_normal: bool


def compute_volumes(
    ledger: Ledger, events: DataFrame, sources: Sequence[Source], day: date, baseline_day: date | None, timezone: str
) -> Volumes:
    """Count recent events and users by day, in total and, if there are several sources, for each.

    Args:
        ledger: The release's loads.
        events: The release's events, with their `load`.
        sources: The configured sources.
        day: The release's date.
        baseline_day: The latest day whose volume was accepted. The counts reach back `HISTORY_DAYS` before it.
        timezone: The zone of the days. It must also be the session's.
    """
    first_day = min(day, baseline_day or day) - timedelta(HISTORY_DAYS - 1)
    loads = [load for load in ledger.loads if load.read_count]
    locations = {source.location for source in sources}
    labels = {load.id: [ALL_SOURCES] for load in loads}
    for load in loads:
        if len(locations) > 1 and load.source_location in locations:
            labels[load.id].append(load.source_location)

    volumes: Volumes = defaultdict(dict)
    if timed_rows := [(load.id, label) for load in loads if load.has_times for label in labels[load.id]]:
        start_time, end_time = (get_end_of_day(bound, timezone) for bound in (first_day - timedelta(1), day))
        recent = events.where((F.col("time") >= F.lit(start_time)) & (F.col("time") < F.lit(end_time)))
        labelled = recent.join(create_small_frame(events.sparkSession, timed_rows, "load long, label string"), "load")
        counts = labelled.groupBy("label", F.to_date("time")).agg(F.count("*"), F.approx_count_distinct("user"))
        for label, event_day, event_count, user_count in counts.collect():
            volumes[label][str(event_day)] = DailyVolume(event_count=event_count, user_count=user_count)

    # Events without times belong to the date of their load. The first date's loads hold all earlier history.
    timed_labels = {label for _, label in timed_rows}
    load_counts: dict[str, Counter[date]] = defaultdict(Counter)
    for load in loads:
        if load.kept_count > 0 and loads[0].day != load.day and first_day <= load.day <= day:
            for label in set(labels[load.id]) - timed_labels:
                load_counts[label][load.day] += load.kept_count
    for label, daily_counts in load_counts.items():
        if len(daily_counts) >= MIN_LOAD_DAYS:
            volumes[label] = {str(key): DailyVolume(event_count=count) for key, count in daily_counts.items()}
    return dict(volumes)


def assess_volumes(
    volumes: Volumes, latest_day: date, baseline_day: date | None, min_volume: float
) -> VolumeAssessment:
    """Compare the events and the users of `latest_day` with their baselines, in total and for each source.

    Args:
        volumes: The result of `compute_volumes`.
        latest_day: The latest whole day.
        baseline_day: Later days are part of a baseline only if they pass the check themselves.
        min_volume: The smallest acceptable fraction of a baseline.
    """
    if not volumes:
        detail = "there are no recent days to compare"
        return VolumeAssessment(CheckResult(name="volume", passed=True, detail=detail, skipped=True), True)
    findings, failures, low_days = [], [], set()
    for location, daily_volumes in sorted(volumes.items()):
        series = {"events": {day: volume.event_count for day, volume in daily_volumes.items()}}
        if all(volume.user_count is not None for volume in daily_volumes.values()):
            series["users"] = {day: volume.user_count or 0 for day, volume in daily_volumes.items()}
        for unit, counts in series.items():
            baseline, series_low_days = _find_low_days(counts, latest_day, baseline_day, min_volume)
            origin = f" from {location}" if location else ""
            findings.append(
                f"{counts.get(str(latest_day), 0):,} {unit}{origin} on {latest_day}, usually {baseline:,.0f}"
            )
            if latest_day in series_low_days:
                failures.append(findings[-1])
            low_days |= {day for day in series_low_days if day > latest_day - timedelta(7)}
    detail = (failures or findings)[0]
    if earlier_days := sorted(low_days - {latest_day}):
        detail += f"; also too few on {', '.join(map(str, earlier_days))}"
    return VolumeAssessment(CheckResult(name="volume", passed=not failures, detail=detail), not low_days)


def _find_low_days(
    counts: Mapping[str, int], latest_day: date, baseline_day: date | None, min_volume: float
) -> tuple[float, set[date]]:
    """Return the baseline of `latest_day`, and all days up to it that are too far below their own."""
    accepted_counts: list[int] = []
    accepted_by_weekday: dict[int, list[int]] = defaultdict(list)
    baseline: float = 0
    low_days = set()
    day = date.fromisoformat(min(counts))
    while day <= latest_day:
        count = counts.get(str(day), 0)
        baseline = median(
            accepted_by_weekday[day.weekday()][-BASELINE_WEEKS:] or accepted_counts[-BASELINE_DAYS:] or [0]
        )
        if baseline >= MIN_BASELINE_COUNT and count < min_volume * baseline:
            low_days.add(day)
        if day not in low_days or (baseline_day and day <= baseline_day):
            accepted_counts.append(count)
            accepted_by_weekday[day.weekday()].append(count)
        day += timedelta(1)
    return baseline, low_days
