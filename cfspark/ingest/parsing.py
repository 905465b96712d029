"""Raw rows to typed events. A row that cannot be used is kept, with a `reason`."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config import Source
from cfspark.config.sources import DEFAULT_NULL_VALUES
from cfspark.data.feedback import LOW_RATING
from cfspark.ingest.ids import add_parsed_id, format_id, is_id_present, normalise_id
from cfspark.ingest.times import DateOrder, add_parsed_time

MAX_ID_LENGTH = 1000
MAX_VALUE = 1e12
MIN_EPOCH_SECONDS = 366 * 86400
NO_USER, ERASED = "no user", "erased user"
BAD_ENCODING, ROUNDED_ID, ID_TYPE_MISMATCH = "id in another encoding", "id rounded as a number", "id of another type"
COMMA_IN_VALUE, UNKNOWN_TIME_FORMAT = "value with a comma", "time in another format"
IMPOSSIBLE_TIME = "impossible time"
RAW_FIELDS = "user", "item", "value", "time"

type RejectRule = tuple[Column, Column | str]  # a condition and its reason


@dataclass(frozen=True)
class ParseOptions:
    """The properties of a source that parsing needs, beyond its settings.

    Attributes:
        date_order: How to read non-ISO dates, or None if the source has none.
        valued_types: The event types whose rows need a value; a missing value of any other type is 1. If None, every
            row needs one.
        rating_midpoint: A smaller value gets the type LOW_RATING. None if the values are not ratings on a scale.
    """

    date_order: DateOrder | None = None
    valued_types: frozenset[str] | None = None
    rating_midpoint: float | None = None


def parse_events(
    rows: DataFrame, source: Source, id_types: Mapping[str, T.DataType], latest_time: datetime, options: ParseOptions
) -> DataFrame:
    """Parse each of `rows`.

    Args:
        rows: `RawRows.rows` of an event source.
        source: Their settings.
        id_types: The types of `user` and `item` in the result.
        latest_time: A later event is rejected.
        options: The detected properties of the source.

    Returns:
        The columns user, item, value, time, type, event_id, file, reason (null for a usable row) and raw (a rejected
        row's RAW_FIELDS as text), and basket if `source.basket` is set.
    """
    types = {field.name: field.dataType for field in rows.schema}
    if "basket" in types:
        rows = _fill_basket_fields(rows, types, source)
    event_type = parse_event_type(types, source)
    for role in ("user", "item"):
        rows = add_parsed_id(rows, role, source.null_values)
    parsed = {"_value": F.lit(1.0)}
    rules = [rule for role in ("user", "item") for rule in _list_id_rules(role, types[role], id_types[role])]
    if "value" in types:
        parsed["_value"] = parse_value(types["value"], source)
        if options.valued_types is not None:
            has_default_value = is_value_missing() & ~event_type.isin(sorted(options.valued_types))
            parsed["_value"] = F.coalesce(parsed["_value"], F.when(has_default_value, 1.0))
            if isinstance(types["value"], T.FloatType | T.DoubleType):
                parsed["_value"] = F.nanvl(parsed["_value"], F.when(has_default_value, 1.0))
        if options.rating_midpoint is not None:
            is_low_rating = (F.col("_value") < options.rating_midpoint) & ~is_value_missing()
            event_type = F.when(is_low_rating, LOW_RATING).otherwise(event_type)
        rules.append(_build_value_rule())
    if "time" in types:
        rows = add_parsed_time(rows, source.time_format, options.date_order)
        rules += _list_time_rules(latest_time)
    else:
        parsed["_time"] = F.lit(None).cast("timestamp")
    reason = F.when(F.col("parse_error").isNotNull(), F.col("parse_error"))
    for condition, rule_reason in rules:
        reason = reason.when(condition, rule_reason)
    raw_fields = F.struct(*(_get_text(types, role).alias(role) for role in RAW_FIELDS))
    columns = [
        *(F.col(f"_{role}").try_cast(id_types[role]).alias(role) for role in ("user", "item")),
        F.col("_value").alias("value"),
        F.col("_time").alias("time"),
        event_type.alias("type"),
        _parse_event_id(types, source).alias("event_id"),
        F.col("file"),
        F.col("_reason").alias("reason"),
        F.when(F.col("_reason").isNotNull(), raw_fields).alias("raw"),
    ]
    if source.basket:
        columns.append((F.col("basket") if "basket" in types else F.lit(None).cast("string")).alias("basket"))
    return rows.withColumns(parsed).withColumn("_reason", reason).select(*columns)


def parse_event_type(types: Mapping[str, T.DataType], source: Source) -> Column:
    """Return the lower-case type of raw rows with the column `types`, or `source.event_type` where there is none."""
    default_type = F.lit(source.event_type.lower())
    if "type" not in types:
        return default_type
    return F.coalesce(F.nullif(F.lower(F.trim(_get_text(types, "type"))), F.lit("")), default_type)


def is_value_missing() -> Column:
    """Return whether the `value` of a raw row is null, blank or one of DEFAULT_NULL_VALUES."""
    return F.col("value").isNull() | F.trim(F.col("value").cast("string")).isin("", *DEFAULT_NULL_VALUES)


def parse_value(data_type: T.DataType, source: Source) -> Column:
    """Return the `value` of raw rows, which has `data_type`, as a double, or null where it is invalid."""
    values = F.col("value")
    if not isinstance(data_type, T.StringType):
        return values.try_cast("double")
    # Accounting exports write a negative number as (2), 2- or with U+2212.
    signed = F.regexp_replace(F.trim(values), r"^(?:\((.+)\)|(.+)-|\u2212(.+))$", "-$1$2$3")
    if source.decimal_comma:
        is_well_formed = signed.rlike(r"^[-+]?(\d*|\d{1,3}([. \u00a0\u202f]\d{3})+)(,\d+)?$")
        return F.when(is_well_formed, F.translate(signed, ",. \u00a0\u202f", ".").try_cast("double"))
    has_thousands_separator = signed.rlike(r"^-?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})$")
    ungrouped = F.when(has_thousands_separator, F.translate(signed, ",", "")).otherwise(signed)
    return F.coalesce(values.try_cast("double"), ungrouped.try_cast("double"))


def _get_text(types: Mapping[str, T.DataType], role: str) -> Column:
    return (F.col(role) if role in types else F.lit(None)).cast("string")


def _parse_event_id(types: Mapping[str, T.DataType], source: Source) -> Column:
    if "event_id" not in types:
        return F.lit(None).cast("string")
    event_id = normalise_id(F.col("event_id"), source.null_values)
    if "element_index" in types:
        # Two lines of one record may have the same item. They are not duplicates of each other.
        return F.concat(event_id, F.lit("#"), F.col("element_index"))
    return event_id


def _fill_basket_fields(rows: DataFrame, types: Mapping[str, T.DataType], source: Source) -> DataFrame:
    """Fill a missing user, time or type from the other lines of the basket in the same file."""
    rows = rows.withColumn("basket", format_id(F.col("basket"), types["basket"], source.null_values))
    # Each row without a basket gets a window partition of its own.
    rows = rows.withColumn("_row_id", F.when(F.col("basket").isNull(), F.monotonically_increasing_id()))
    window, filled = Window.partitionBy("file", "basket", "_row_id"), {}
    for role in ("user", "time", "type"):
        if role in types:
            is_present = is_id_present(F.col(role), source.null_values)
            candidate = F.when(is_present & F.col("parse_error").isNull(), F.col(role))
            basket_value = F.min(candidate).over(window)
            if role != "time":  # lines that disagree determine no value
                basket_value = F.when(basket_value == F.max(candidate).over(window), basket_value)
            filled[role] = F.when(is_present, F.col(role)).otherwise(F.coalesce(basket_value, F.col(role)))
    return rows.withColumns(filled)


def _list_id_rules(role: str, data_type: T.DataType, expected_type: T.DataType) -> list[RejectRule]:
    ids = F.col(f"_{role}")
    rules: list[RejectRule] = [(ids.isNull(), f"no {role}")]
    if isinstance(data_type, T.FloatType | T.DoubleType):
        max_exact_integer = 2**24 if isinstance(data_type, T.FloatType) else 2**53
        rules.append(((ids != F.col(role)) | (F.abs(F.col(role)) >= max_exact_integer), ROUNDED_ID))
    elif not isinstance(data_type, T.IntegralType):
        rules.append((F.octet_length(ids) > MAX_ID_LENGTH, "id too long"))
        rules.append((ids.contains("\ufffd"), BAD_ENCODING))
        rules.append((ids.contains("+") & ids.rlike(r"(^| \| )\d([.,]\d+)?[eE]\+\d+($| \| )"), ROUNDED_ID))
    if data_type != expected_type and not isinstance(expected_type, T.StringType):
        rules.append((~ids.try_cast(expected_type).cast("string").eqNullSafe(ids.cast("string")), ID_TYPE_MISMATCH))
    return rules


def _build_value_rule() -> RejectRule:
    text, value = F.col("value").cast("string"), F.col("_value")
    reason = F.when(text.rlike(r"^ *-?[\d.]*,[\d,]+ *$"), COMMA_IN_VALUE).when(text.rlike("[^ ]"), "bad value")
    return value.isNull() | ~(F.abs(value) <= MAX_VALUE), reason.otherwise("no value")


def _list_time_rules(latest_time: datetime) -> list[RejectRule]:
    text, time = F.col("time").cast("string"), F.col("_time")
    resembles_date = text.rlike(r"^ *(\d{1,2}[./ -]\w{1,9}[./ -]\d\d|[A-Za-z]{3,9} \d)")
    reason = F.when(resembles_date, UNKNOWN_TIME_FORMAT).when(text.rlike("[^ ]"), "bad time")
    is_impossible = (F.unix_seconds(time) < MIN_EPOCH_SECONDS) | (time > F.lit(latest_time))
    return [(time.isNull(), reason.otherwise("no time")), (is_impossible, IMPOSSIBLE_TIME)]
