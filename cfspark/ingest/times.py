"""Parsing of event times, and detection of the order of day and month."""

import re
from collections.abc import Iterable
from enum import StrEnum

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.errors import InputError

# The patterns are valid in both Python and Java.
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+)?"
_NUMBER_OR_MONTH = r"(?:(\d{1,4})(?:st|nd|rd|th)?|([a-z]{3})[a-z]*)"
DATE_PATTERN = (
    rf"(?i)^{_WEEKDAY}{_NUMBER_OR_MONTH}[ ./-]+{_NUMBER_OR_MONTH}[ ./,-]+(\d{{4}}|\d\d?)(?!\d)(?:at|[\s,:T])*"
)
NUMERIC_DATE_PATTERN = rf"(?i)^\s*{_WEEKDAY}(\d\d?[ ./-]+\d\d?[ ./,-]+(?:\d{{4}}|\d\d))(?!\d)"
ISO_PATTERN = r"(?i)^\d{4}[-/]\d\d?[-/]\d(?!.*[ap]m)"
BASIC_ISO_PATTERN = r"^\d{8}T\d{6}"
# Spark datetime patterns, for text in which DATE_PATTERN has been rewritten as `A/B/C `.
UNAMBIGUOUS_DATE_FORMATS = "[yyyy/M/d ][d/MMM/yyyy ][d/MMM/yy ][MMM/d/yyyy ][yyyyMMdd'T'HHmmss]"
CLOCK_FORMATS = "[h:mm[:ss][ ]a][H:mm[:ss[.SSSSSSSSS]]][ ][XXX][XX][z]"


class DateOrder(StrEnum):
    """How a source's non-ISO dates are read. UNKNOWN accepts only those that both orders read alike."""

    DAY_FIRST = "day first"
    MONTH_FIRST = "month first"
    UNKNOWN = "unknown"


def add_parsed_time(rows: DataFrame, time_format: str | None, date_order: DateOrder | None) -> DataFrame:
    """Add `_time`, the timestamp in the column `time`, or null if it is invalid. The session's zone is the default.

    Args:
        rows: The raw rows.
        time_format: A Spark pattern that every value has, if one is configured.
        date_order: How to read dates such as `25/03/2024` and `25 Mar 2024`, or None if the source has none.
    """
    times, data_type = F.col("time"), rows.schema["time"].dataType
    if isinstance(data_type, T.TimestampType | T.TimestampNTZType | T.DateType):
        return rows.withColumn("_time", times.cast("timestamp"))
    text = F.trim(times.cast("string"))
    if time_format:
        return rows.withColumn("_time", F.try_to_timestamp(text, F.lit(time_format)))
    is_text = isinstance(data_type, T.StringType)
    rows = rows.withColumn("_text_time", _parse_text(text, date_order) if is_text else F.lit(None).cast("timestamp"))
    # As a column, the number is parsed once. Spark would repeat it for each use in a conditional expression.
    rows = rows.withColumn("_number", F.when(F.col("_text_time").isNull(), times.try_cast("double")))
    return rows.withColumn("_time", F.coalesce("_text_time", _parse_number(F.col("_number"), times)))


def is_local_time(text: str) -> bool:
    """Return whether `add_parsed_time` needs a `date_order` to read `text`."""
    text = text.strip()
    if re.match(ISO_PATTERN, text):
        return False
    return bool(re.match(DATE_PATTERN, text) or re.match(BASIC_ISO_PATTERN, text))


def choose_date_order(dates: Iterable[str], example: str, location: str, setting: str) -> DateOrder:
    """Return the only order of day and month that fits all `dates`.

    Args:
        dates: The distinct matches of NUMERIC_DATE_PATTERN in a source. Those that fit neither order are ignored.
        example: A complete value, from which the suggested `time_format` takes its clock fields.
        location: The source, for messages.
        setting: The key of its time format, for messages.

    Returns:
        UNKNOWN if the order makes no difference to any date.

    Raises:
        InputError: If both orders fit, neither does, or the first field may be a two-digit year.
    """
    fields = {date: [int(number) for number in re.findall(r"\d+", date)] for date in sorted(dates)}
    fields = {date: numbers for date, numbers in fields.items() if 1 <= min(numbers[:2]) <= 12}
    fields = {date: numbers for date, numbers in fields.items() if max(numbers[:2]) <= 31}
    day_first = [date for date, numbers in fields.items() if numbers[0] > 12]
    month_first = [date for date, numbers in fields.items() if numbers[1] > 12]
    order_dependent = [date for date, numbers in fields.items() if numbers[0] != numbers[1]]
    if not order_dependent:
        return DateOrder.UNKNOWN
    formats = _suggest_formats(list(fields), example)
    choice = f'Set {setting} to "{formats[0]}" (day first) or "{formats[1]}" (month first).'
    if day_first and month_first:
        raise InputError(
            f"{location}: {day_first[0]!r} has the day first, but {month_first[0]!r} has the month first. Export the "
            f"dates in one order, or use a source for each. {choice}"
        )
    if not day_first and not month_first:
        raise InputError(f"{location}: dates such as {order_dependent[0]!r} fit two orders of day and month. {choice}")
    short_dates = {date: numbers for date, numbers in fields.items() if numbers[2] < 100}
    if day_first and short_dates and _may_start_with_year(short_dates):
        raise InputError(
            f"{location}: dates such as {next(iter(short_dates))!r} may start with the day or with the year. "
            f'Set {setting} to "{formats[0]}" (day first) or "{formats[2]}" (year first).'
        )
    return DateOrder.DAY_FIRST if day_first else DateOrder.MONTH_FIRST


def _may_start_with_year(dates: dict[str, list[int]]) -> bool:
    """A year field has fewer distinct values than a day field. On a tie, hyphens suggest ISO order."""
    first_count, last_count = (len({numbers[index] for numbers in dates.values()}) for index in (0, 2))
    return first_count < last_count or (first_count == last_count and "-" in next(iter(dates)))


def _suggest_formats(dates: list[str], example: str) -> list[str]:
    """Return Spark patterns for `dates`: day first, month first and year first."""
    is_padded = all(re.match(r"\d\d\D+\d\d", date) for date in dates)
    day, month = ("dd", "MM") if is_padded else ("d", "M")
    year = "yyyy" if re.search(r"\d{4}", dates[0]) else "yy"
    separator = re.findall(r"\D+", dates[0])[0]
    clock = ""
    if match := re.search(r"(?i)(,? )\d\d?:\d\d(:\d\d)?( ?[ap]m)?", example):
        hour = "HH" if is_padded else "H"
        clock = f"{match[1]}{'h' if match[3] else hour}:mm"
        if match[2]:
            clock += ":ss"
        if match[3]:
            clock += f"{match[3][:-2]}a"
    return [separator.join(order) + clock for order in ((day, month, year), (month, day, year), (year, month, day))]


def _parse_text(text: Column, date_order: DateOrder | None) -> Column:
    separator = F.substring(text, 5, 1)
    iso_time = F.when(separator == "-", text.try_cast("timestamp"))
    iso_time = iso_time.when(separator == "/", F.translate(text, "/", "-").try_cast("timestamp"))
    if date_order is None:
        return iso_time
    # A failed cast throws an exception internally, which costs more than the match that avoids it.
    return F.coalesce(F.when(text.rlike(r"^\d{4}[-/]"), iso_time), _parse_local_time(text, date_order))


def _parse_local_time(text: Column, date_order: DateOrder) -> Column:
    text = F.translate(F.nullif(text, F.lit("")), "\u00a0\u202f", "  ")
    rewritten = F.regexp_replace(text, DATE_PATTERN, "$1$2/$3$4/$5 ")
    order = "M/d" if date_order == DateOrder.MONTH_FIRST else "d/M"
    pattern = f"{UNAMBIGUOUS_DATE_FORMATS}[{order}/yyyy ][{order}/yy ]{CLOCK_FORMATS}"
    time = F.try_to_timestamp(rewritten, F.lit(pattern))
    if date_order == DateOrder.UNKNOWN:
        return F.when(~rewritten.rlike(r"^0?+(\d\d?)/(?!0?\1/)\d"), time)
    return time


def _parse_number(number: Column, times: Column) -> Column:
    """Read `yyyyMMdd[HHmm[ss[SSS]]]`, or else an epoch number. `number` is `times` as a double."""
    # For the years 1973 to 5138, the ranges of seconds, milliseconds, microseconds and nanoseconds are disjoint.
    unit = F.when(number < 1e11, 1e6).when(number < 1e14, 1e3).when(number < 1e17, 1.0).otherwise(1e-3)
    epoch_time = F.timestamp_micros((number * unit).try_cast("long"))
    # Epoch numbers with 8, 12, 14 or 17 digits that start with 19 or 20 are before 1977 or after 2500.
    magnitude = F.floor(F.log10(number))
    is_compact = magnitude.isin(7, 11, 13, 16) & (F.abs(number / F.pow(10.0, magnitude) - 2) <= 0.1)
    digits = F.rpad(times.try_cast("decimal(17,0)").cast("string"), 14, "0")
    return F.when(is_compact, F.try_to_timestamp(digits, F.lit("yyyyMMddHHmmss"))).otherwise(epoch_time)
