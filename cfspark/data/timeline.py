"""The reference time and the label window, derived from the number of events on each day."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from statistics import median
from zoneinfo import ZoneInfo

BASELINE_DAY_COUNT = 28  # earlier days with events, against which a day is judged
MIN_VOLUME_FRACTION = 0.02  # of their median; a day below it holds stray timestamps
LABEL_FRACTION = 0.1  # of all events, in one label window
MAX_LABEL_EVENTS = 150_000  # a window with more sampled events than this is shortened


@dataclass(frozen=True)
class Timeline:
    """The events before `until`: their number on each day in `timezone`, and in all, with or without a time."""

    daily_counts: Mapping[date, int]
    event_count: int
    until: datetime
    timezone: str

    def find_reference_time(self) -> datetime:
        """Return the end of the last day with a plausible volume of events, or `until` if that is earlier."""
        if not self.daily_counts:
            return self.until
        days = sorted(self.daily_counts)
        counts = [self.daily_counts[day] for day in days]
        index = len(days) - 1
        while index > 0:
            baseline = median(counts[max(index - BASELINE_DAY_COUNT, 0) : index])
            if counts[index] >= max(MIN_VOLUME_FRACTION * baseline, min(2, baseline)):
                break
            index -= 1
        zone = ZoneInfo(self.timezone)
        return min(datetime.combine(days[index] + timedelta(1), time(), zone), self.until.astimezone(zone))

    def choose_window_days(self, sample_fraction: float) -> int:
        """Return the length of a label window, for a ranker that is fitted on `sample_fraction` of the users."""
        end_day = (self.find_reference_time() - timedelta.resolution).date() + timedelta(1)
        counts = sorted(((day, count) for day, count in self.daily_counts.items() if day < end_day), reverse=True)
        remaining = min(LABEL_FRACTION * sum(count for _, count in counts), MAX_LABEL_EVENTS / sample_fraction)
        window_days = 1
        for day, count in counts:
            if remaining < count / 2:
                break
            remaining -= count
            window_days = (end_day - day).days
        # Whole weeks keep the weekly cycle out of the labels.
        return 7 * math.floor(window_days / 7 + 0.5) if window_days > 5 else window_days

    def count_days(self) -> int:
        """Return the number of days up to the reference time, ignoring the earliest 1% of events as strays."""
        remaining = 0.01 * sum(self.daily_counts.values())
        for day, count in sorted(self.daily_counts.items()):
            remaining -= count
            if remaining < 0:
                return max((self.find_reference_time().date() - day).days, 1)
        return 0
