"""Columns from `key=value` directory names."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
DATE_KEYS = "dt", "ds", "date", "day", "event_date", "partition_date"
HOUR_KEYS = "hour", "hr", "hh"
TIME_KEY = "directory time"


def parse_partition_values(path: str) -> dict[str, str | None]:
    """Return the value of each `key=value` directory in `path`.

    If the directories state a date, as in `dt=2024-03-10/hour=09` or `year=2024/month=3/day=10`, the result also has
    TIME_KEY, whose value is that time as one string.
    """
    values: dict[str, str | None] = {}
    for directory in path.split("/")[:-1]:
        key, equals_sign, value = directory.partition("=")
        if key and equals_sign:
            values[unquote(key)] = None if value == NULL_PARTITION else unquote(value)
    if time := _build_time({key.lower(): value for key, value in values.items() if value}):
        values[TIME_KEY] = time
    return values


def build_partition_array(values: Sequence[str | None], infer_integers: bool) -> pa.Array:
    """Return `values` as strings, or, with `infer_integers`, as the integer type that Spark would infer for them."""
    strings = pa.array(values, pa.string())
    texts = [value for value in values if value is not None]
    if not (infer_integers and texts and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text) for text in texts)):
        return strings
    return strings.cast(pa.int32() if all(abs(int(text)) < 2**31 for text in texts) else pa.int64())


def _build_time(values: dict[str, str]) -> str | None:
    if "year" in values and "month" in values:
        date = f"{values['year']}-{values['month']}-{values.get('day', '1')}"
    else:
        date = next((values[key] for key in DATE_KEYS if re.fullmatch(r"\d.{5,}", values.get(key, ""))), "")
    # 20240310, 2024031009 and 2024-03-10-09.
    if match := re.fullmatch(r"((?:19|20)\d\d)-?(\d\d)-?(\d\d)(?:[-T ]?([01]\d|2[0-3]))?", date):
        date = "-".join(match.groups()[:3])
        if match[4]:
            return f"{date} {match[4]}:00"
    hour = next((values[key] for key in HOUR_KEYS if values.get(key, "").isdecimal()), None)
    if date and hour and ":" not in date:
        return f"{date} {hour}:00"
    return date or None
