"""Properties of a source that no single row shows: the date order, the types that have values, the rating scale.

Each is first looked for in a bounded sample. A pass over all rows runs only if the sample calls for it. The results are
remembered between loads, as strings.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config import Source
from cfspark.config.sources import DEFAULT_NULL_VALUES, Table
from cfspark.ingest.column_detection import format_option, get_configured_columns, normalise_name
from cfspark.ingest.parsing import ParseOptions, is_value_missing, parse_event_type, parse_value
from cfspark.ingest.raw_rows import RawRows
from cfspark.ingest.times import NUMERIC_DATE_PATTERN, DateOrder, choose_date_order, is_local_time

KEYS_BY_ROLE = {"time": ("date_order",), "value": ("type_has_values", "rating_scale")}
MAX_EVENT_TYPES = 100
MAX_DISTINCT_DATES = 100_000
STANDARD_SCALE_MAXIMA = 1, 5, 10, 100
MIN_RATINGS_FOR_OBSERVED_SCALE = 100
OUTLIER_FRACTION = 0.005
MAX_LOW_RATING_FRACTION = 0.8

type RatingScale = tuple[float, float]


def profile_source(
    raw_rows: Sequence[RawRows], source: Source, detected: Mapping[str, str], values_are_ratings: bool
) -> dict[str, str]:
    """Return `detected`, the properties remembered from earlier loads, updated with those of `raw_rows`.

    Args:
        raw_rows: The rows to load.
        source: Their settings.
        detected: The previous result for this source.
        values_are_ratings: Whether `events.kind` is `ratings`, in which case values are used as they are.

    Raises:
        InputError: If the order of day and month cannot be determined.
    """
    result, settings = dict(detected), get_configured_columns(source)
    for role, keys in KEYS_BY_ROLE.items():
        if detected.get(f"{role}_column") != str(settings.get(role)):  # they describe another column
            result = {key: value for key, value in result.items() if key not in keys}
    is_order_known = result.get("date_order", DateOrder.UNKNOWN) != DateOrder.UNKNOWN
    if not source.time_format and not is_order_known and (date_order := detect_date_order(raw_rows, "time", source)):
        result["date_order"] = date_order.value
    if values_are_ratings:
        return result
    if valued := [raw for raw in raw_rows if "value" in raw.mapping]:
        has_values = _detect_valued_types(valued, source, json.loads(result.get("type_has_values", "{}")))
        result["type_has_values"] = json.dumps(has_values, sort_keys=True)
    if rated := [raw for raw in raw_rows if has_rating_column(raw)]:
        previous_scale = json.loads(result.get("rating_scale", "null"))
        result["rating_scale"] = json.dumps(_detect_rating_scale(rated, source, previous_scale))
    return result


def build_parse_options(raw: RawRows, detected: Mapping[str, str], values_are_ratings: bool) -> ParseOptions:
    """Return the options for `raw`, given the result of `profile_source` and its `values_are_ratings`."""
    date_order = DateOrder(detected["date_order"]) if "date_order" in detected else None
    if values_are_ratings:
        return ParseOptions(date_order)
    has_values = json.loads(detected.get("type_has_values", "null"))
    valued_types = None if has_values is None else frozenset(name for name in has_values if has_values[name])
    scale = json.loads(detected.get("rating_scale", "null"))
    return ParseOptions(date_order, valued_types, sum(scale) / 2 if scale and has_rating_column(raw) else None)


def has_rating_column(raw: RawRows) -> bool:
    """Return whether the name of the value column denotes ratings."""
    return any(normalise_name(name).endswith(("rating", "ratings", "stars")) for name in raw.mapping.get("value", ()))


def estimate_rating_scale(histogram: Mapping[float, int]) -> RatingScale | None:
    """Return the minimum and maximum of the scale, given the count of each rating, or None if the values are counts."""
    total_count, cumulative_count, inliers = sum(histogram.values()), 0, []
    for rating, count in sorted(histogram.items()):
        if cumulative_count + count > OUTLIER_FRACTION * total_count and (
            cumulative_count < (1 - OUTLIER_FRACTION) * total_count
        ):
            inliers.append(rating)
        cumulative_count += count
    if not inliers or inliers[-1] > STANDARD_SCALE_MAXIMA[-1]:
        return None
    maximum = max(math.ceil(inliers[-1]), 1)
    if total_count < MIN_RATINGS_FOR_OBSERVED_SCALE or maximum > 20:
        maximum = min(standard for standard in STANDARD_SCALE_MAXIMA if standard >= maximum)
    minimum = min(inliers[0], 1 if maximum > 1 else 0)
    low_count = sum(count for rating, count in histogram.items() if rating < (minimum + maximum) / 2)
    # MLlib's convention also names a column of play counts `rating`. Counts have a long tail; ratings do not.
    if maximum > 5 and low_count > MAX_LOW_RATING_FRACTION * total_count:
        return None
    return minimum, maximum


def select_from_all(raw_rows: Sequence[RawRows], get_columns: Callable[[RawRows], Sequence[Column]]) -> DataFrame:
    """Return the union of `get_columns(raw)` over the well-formed rows of each of `raw_rows`."""
    frames = (raw.rows.where(F.col("parse_error").isNull()).select(*get_columns(raw)) for raw in raw_rows)
    return reduce(DataFrame.union, frames)


def detect_date_order(raw_rows: Sequence[RawRows], role: str, table: Table) -> DateOrder | None:
    """Return how to read the non-ISO dates in the column of `role`, or None if the samples have none.

    Raises:
        InputError: If the order of day and month cannot be determined.
    """
    raw_rows = [raw for raw in raw_rows if isinstance(raw.types.get(role), T.StringType)]
    example = next((text for raw in raw_rows for text in raw.sample[role] if text and is_local_time(text)), None)
    if example is None:
        return None
    dates = select_from_all(raw_rows, lambda _: [F.regexp_extract(role, NUMERIC_DATE_PATTERN, 1)])
    distinct_dates = [row[0] for row in dates.distinct().limit(MAX_DISTINCT_DATES).collect() if row[0]]
    return choose_date_order(distinct_dates, example, table.location, format_option(table, "time_format"))


def _detect_valued_types(
    raw_rows: Sequence[RawRows], source: Source, previous: dict[str, bool] | None
) -> dict[str, bool] | None:
    """Map each event type to whether it has values; None if there are too many types. A previous entry is final."""
    if previous is None:
        return None
    has_values: dict[str, bool] = {}
    for raw in raw_rows:
        values = raw.sample["value"]
        for type_text, value in zip(raw.sample.get("type", [None] * len(values)), values, strict=True):
            name = ((type_text or "").strip() or source.event_type).lower()
            has_values[name] = has_values.get(name, False) or (value or "").strip() not in ("", *DEFAULT_NULL_VALUES)
    if any(not has_value and name not in previous for name, has_value in has_values.items()):
        rows = select_from_all(raw_rows, lambda raw: [parse_event_type(raw.types, source), ~is_value_missing()])
        by_type = rows.toDF("type", "has_value").groupBy("type").agg(F.bool_or("has_value"))
        has_values = {row[0]: row[1] for row in by_type.limit(MAX_EVENT_TYPES + 1).collect()}
    has_values |= previous
    return has_values if len(has_values) <= MAX_EVENT_TYPES else None


def _detect_rating_scale(
    raw_rows: Sequence[RawRows], source: Source, previous: RatingScale | None
) -> RatingScale | None:
    ratings = []
    for text in (text for raw in raw_rows for text in raw.sample["value"] if text):
        with suppress(ValueError):
            ratings.append(float(text.replace(",", ".")))
    ratings = [rating for rating in ratings if math.isfinite(rating)]
    if previous and max(ratings, default=previous[1]) <= previous[1]:
        return previous
    scale = estimate_rating_scale(Counter(ratings))
    # A sample of sorted ratings, or one that does not reach a standard maximum, may not span the scale.
    is_representative = ratings not in (sorted(ratings), sorted(ratings, reverse=True))
    if not is_representative or (scale and max(ratings) not in STANDARD_SCALE_MAXIMA):
        values = select_from_all(raw_rows, lambda raw: [parse_value(raw.types["value"], source)]).toDF("value").dropna()
        bucket = F.round(F.greatest(F.least("value", F.lit(1000.0)), F.lit(-1000.0)), 1)
        scale = estimate_rating_scale({row[0]: row[1] for row in values.groupBy(bucket).count().collect()})
    if previous and (scale is None or scale[1] <= previous[1]):
        return previous
    return scale
