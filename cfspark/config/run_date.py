"""The date that a command works on."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

MAX_DAYS_AHEAD = 366
END_OF_TIME = datetime(9000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class RunDate:
    """The dates of one command, resolved once.

    Attributes:
        day: The last day whose events count.
        today: The current date.
        timezone: The zone of both dates, and of event times that name none.
    """

    day: date
    today: date
    timezone: str

    @property
    def end_time(self) -> datetime:
        """The midnight that ends `day`."""
        return get_end_of_day(self.day, self.timezone)

    @property
    def latest_plausible_time(self) -> datetime:
        """Later event times are rejected as impossible."""
        return datetime.combine(max(self.day, self.today) + timedelta(MAX_DAYS_AHEAD), time(), ZoneInfo("UTC"))


def get_end_of_day(day: date, timezone: str) -> datetime:
    """Return the midnight that ends `day` in `timezone`."""
    return datetime.combine(day + timedelta(1), time(), ZoneInfo(timezone))
