from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from cfspark.data.timeline import Timeline

NOW = datetime(2030, 1, 1, tzinfo=UTC)
LAST_DAY = date(2024, 3, 31)


def make_timeline(day_count=100, daily_count=1000, strays=None, until=NOW, timezone="UTC"):
    counts = {LAST_DAY - timedelta(age): daily_count for age in range(day_count)} | (strays or {})
    return Timeline(counts, sum(counts.values()), until, timezone)


@pytest.mark.parametrize("daily_count", [3, 1000])
@pytest.mark.parametrize("stray_day", [date(2024, 4, 1), date(2029, 1, 1), date(1970, 1, 1)])
def test_stray_timestamp_moves_neither_the_reference_time_nor_the_window(daily_count, stray_day):
    timeline = make_timeline(daily_count=daily_count, strays={stray_day: 1})
    assert timeline.find_reference_time() == datetime(2024, 4, 1, tzinfo=UTC)
    assert timeline.choose_window_days(1) == 7
    assert timeline.count_days() in (99, 100)


def test_reference_time_is_local_midnight_and_never_after_until():
    zone = ZoneInfo("Asia/Tokyo")
    assert make_timeline(timezone=zone.key).find_reference_time() == datetime(2024, 4, 1, tzinfo=zone)
    noon = datetime(2024, 3, 31, 12, tzinfo=UTC)
    assert make_timeline(until=noon).find_reference_time() == noon


@pytest.mark.parametrize(
    ("day_count", "daily_count", "sample_fraction", "expected"),
    [(5, 1000, 1, 1), (30, 1000, 1, 3), (300, 1000, 1, 28), (300, 50_000, 1, 3), (300, 50_000, 0.2, 14)],
)
def test_window_holds_a_tenth_of_the_events_up_to_a_limit(day_count, daily_count, sample_fraction, expected):
    assert make_timeline(day_count, daily_count).choose_window_days(sample_fraction) == expected
