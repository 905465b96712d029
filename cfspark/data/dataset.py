"""Events and their interactions as DataFrames."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cached_property
from math import ceil, inf

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config import Compute, Config, Events, Lists
from cfspark.data.aggregation import Aggregator
from cfspark.data.columns import build_struct_type, get_column_type, validate_id_columns
from cfspark.data.feedback import COMMON_POSITIVE_TYPES, NEGATIVE_TYPE_PATTERN
from cfspark.data.interactions import DEFAULT_EVENT_TYPE, SECONDS_PER_DAY, TIME_COLUMNS, get_exclusion_days
from cfspark.data.side_information import SideInformation
from cfspark.data.timeline import Timeline
from cfspark.engine.base import Message, MessageType
from cfspark.engine.frames import inherit_source, iterate_payloads, to_dataframe
from cfspark.engine.partitioning import MAX_BLOCKS, partition_by_id
from cfspark.engine.rdd import count_cores
from cfspark.errors import InputError

EXCLUDE_METADATA_KEY = "cfspark.exclude"  # on the `hidden` column: the rules that `strengths` applied
BYTES_PER_EVENT = 200  # at the peak of aggregating a block
MAX_SINGLE_BLOCK_EVENTS = 1_000_000
STATE_TYPES: dict[str, T.DataType] = {
    **dict.fromkeys(("value", "decayed_count"), T.FloatType()),
    **dict.fromkeys(("event_count", "untimed_count"), T.IntegerType()),
    **dict.fromkeys(("first_event_time", "last_event_time"), T.TimestampType()),
    "hidden": T.BooleanType(),
}
USER_HASH_RANGE = 2**30
MAX_USER_SAMPLE_FRACTION = 0.1  # a user with more of a sample's events than this is left out of it


@dataclass(frozen=True)
class Dataset:
    """What models are fitted to.

    Attributes:
        events: Rows of (user, item[, value][, time][, type]). Only those before `until` count.
        interactions: The result of `build_interactions`.
        catalogue: The result of `build_catalogue`, perhaps with the items' `attributes`.
        until: The time at which the models are fitted.
        timezone: The zone in which events are assigned to days.
        user_markets: Rows of (user, market).
        markets: All markets that the items or the users name.
        user_attributes: Rows of (user, attributes).
        friends: Rows of (user, friend).
    """

    events: DataFrame
    interactions: DataFrame
    catalogue: DataFrame
    until: datetime
    timezone: str = "UTC"
    user_markets: DataFrame | None = None
    markets: Sequence[str] = ()
    user_attributes: DataFrame | None = None
    friends: DataFrame | None = None

    @property
    def side_information(self) -> SideInformation:
        return SideInformation(self.catalogue, self.user_attributes, self.friends)

    @cached_property
    def timeline(self) -> Timeline:
        """The number of events on each day."""
        return build_timeline(self.events, self.until, self.timezone)

    def sample_events(self, fraction: float) -> DataFrame:
        """Return all events of a fixed `fraction` of the users, as (user, item, value, time, type[, load])."""
        events = select_events_before(self.events, self.until)
        if fraction < 1:
            events = events.where(is_sampled_user(fraction))
            max_count = MAX_USER_SAMPLE_FRACTION * fraction * self.timeline.event_count
            outliers = events.groupBy("user").count().where(F.col("count") > max_count)
            events = events.join(F.broadcast(outliers), "user", "anti")
        columns = F.col("value").cast("double"), F.col("time").cast("timestamp"), F.col("type").cast("string")
        return events.dropna(subset=["user", "item"]).select("user", "item", *columns, *_get_load_columns(events))


def is_sampled_user(fraction: float) -> Column:
    """Return whether the column `user` is in a fixed `fraction` of all users."""
    return F.pmod(F.xxhash64("user"), F.lit(USER_HASH_RANGE)) < fraction * USER_HASH_RANGE


def build_timeline(events: DataFrame, until: datetime, timezone: str) -> Timeline:
    """Count the `events` before `until` by their day in `timezone`."""
    if "time" not in events.columns:
        return Timeline({}, 0, until, timezone)
    seconds = F.unix_seconds(F.from_utc_timestamp(F.col("time").cast("timestamp"), F.lit(timezone)))
    rows = select_events_before(events, until).groupBy(F.floor(seconds / SECONDS_PER_DAY)).count().collect()
    daily_counts = {date(1970, 1, 1) + timedelta(day): count for day, count in rows if day is not None}
    return Timeline(daily_counts, sum(count for _, count in rows), until, timezone)


def add_default_columns(events: DataFrame) -> DataFrame:
    """Return `events` with the columns `value`, `time` and `type` added where they are missing."""
    defaults = {"value": F.lit(1.0), "time": F.lit(None).cast("timestamp"), "type": F.lit(DEFAULT_EVENT_TYPE)}
    return events.withColumns({name: column for name, column in defaults.items() if name not in events.columns})


def select_events_before(events: DataFrame, until: datetime) -> DataFrame:
    """Return the `events` before `until` or without a time, with the default columns."""
    return add_default_columns(events).where(F.col("time").isNull() | (F.col("time") < F.lit(until)))


def select_event_types(events: DataFrame, settings: Events, event_types: Collection[str]) -> DataFrame:
    """Return `events` in which only those of `event_types`, if there are any, are preferences.

    Implicit events of other types keep a negative value, and still exclude their items.
    """
    if not event_types:
        return events
    events = add_default_columns(events)
    is_selected = F.lower("type").isin([name.lower() for name in event_types])
    if settings.kind == "ratings":
        return events.where(is_selected)
    is_kept = is_selected | (compute_weighted_value(settings.weights) < 0)
    return events.withColumn("value", F.when(is_kept, F.col("value")).otherwise(0))


def strengths(
    events: DataFrame, settings: Events | None = None, lists: Lists | None = None, until: datetime | None = None
) -> DataFrame:
    """Aggregate events to one row per user and item.

    Args:
        events: Rows of (user, item[, value][, time][, type]). An event without a time has age 0.
        settings: How values are weighted, scaled and decayed.
        lists: Supplies `exclude`, which applies to all events, whatever `settings.window_days` is.
        until: Later events are ignored, and ages are measured from here.

    Returns:
        Rows of (user, item, value, hidden). `value` is the strength r, or null if the pair is not a preference.

    Raises:
        InputError: If an id column is missing or has an unsupported type, or if a setting needs `until`.
    """
    lists = lists or Lists()
    interactions = aggregate_pairs(events, settings or Events(), lists, until, until, with_times=False)
    return interactions.withMetadata("hidden", {EXCLUDE_METADATA_KEY: _encode_exclusions(lists)})


def build_interactions(events: DataFrame, config: Config, until: datetime, with_times: bool = False) -> DataFrame:
    """Return the `interactions` table of the `events` before `until`. See `create_aggregator`."""
    return run_aggregator(create_aggregator(events, config, until, with_times), events, until, config.compute)


def create_aggregator(events: DataFrame, config: Config, until: datetime, with_times: bool = False) -> Aggregator:
    """Return the rules by which `config` aggregates the `events` before `until`.

    They are those of `strengths`, with the `TIME_COLUMNS` for ratings, `with_times` or a time-aware ranking. In the
    last case the half-life runs up to the reference time, so old data ranks as it did on its last day.
    """
    decay_time = until
    if config.lists.is_time_aware and config.events.half_life_days:
        decay_time = build_timeline(events, until, config.timezone).find_reference_time()
    with_times = (with_times or config.lists.is_time_aware or config.ratings) and "time" in events.columns
    return Aggregator(config.events, config.lists.exclude, _to_day(until), _to_day(decay_time), with_times)


def aggregate_pairs(
    events: DataFrame,
    settings: Events,
    lists: Lists,
    until: datetime | None,
    decay_time: datetime | None,
    with_times: bool,
) -> DataFrame:
    """Like `strengths`, with the half-life measured up to `decay_time`, and the `TIME_COLUMNS` if `with_times`."""
    has_day_rule = any(isinstance(rule, int) for rule in lists.exclude.values())
    if until is None and (settings.window_days or settings.half_life_days or has_day_rule):
        raise InputError("`until` is None, but events.window_days, events.half_life_days or lists.exclude needs it.")
    aggregator = Aggregator(settings, lists.exclude, _to_day(until), _to_day(decay_time), with_times)
    pairs = run_aggregator(aggregator, events, until, Compute())
    return inherit_source(pairs.select("user", "item", "value", "hidden", *(TIME_COLUMNS if with_times else ())), pairs)


def run_aggregator(
    aggregator: Aggregator,
    events: DataFrame,
    until: datetime | None,
    compute: Compute,
    row_count: int | None = None,
    earlier_pairs: DataFrame | None = None,
) -> DataFrame:
    """Return (user, item, value, hidden) and the aggregator's states, with each user's rows in one partition.

    Args:
        aggregator: The rules.
        events: Rows of (user, item[, value][, time][, type][, load]).
        until: Later events are ignored.
        compute: The number of blocks and the memory budget.
        row_count: An upper bound on the number of events and earlier pairs. By default the events are counted.
        earlier_pairs: A result of the same incremental rules for other events, to which `events` are added.

    Raises:
        InputError: If an id column is missing or has an unsupported type.
    """
    validate_id_columns(events, "events")
    events = select_events_before(events, until) if until else add_default_columns(events)
    columns = [F.col("user"), F.col("item"), F.col("value").cast("double"), F.col("type").cast("string")]
    if aggregator.reads_times:
        columns.append(F.unix_micros(F.col("time").cast("timestamp")).alias("time"))
    if aggregator.settings.kind == "ratings" and "load" in events.columns:
        columns.append(F.col("load").try_cast("long"))
    max_block_rows = int(compute.memory_mb * 2**20 / BYTES_PER_EVENT)
    row_count = events.count() if row_count is None else row_count
    block_count = compute.blocks or 1
    if not compute.blocks and row_count > min(MAX_SINGLE_BLOCK_EVENTS, max_block_rows):
        # With a power of two, the block counts of later stages and releases are likely to divide this one.
        core_count = count_cores(events.sparkSession)
        block_count = min(core_count << (ceil(row_count / max_block_rows / core_count) - 1).bit_length(), MAX_BLOCKS)
    rows = partition_by_id(events.select(*columns), MessageType.ROWS, block_count)
    if earlier_pairs is not None:
        states = inherit_source(earlier_pairs.select("user", "item", *aggregator.state_columns), earlier_pairs)
        rows = rows.concat_partitions(partition_by_id(states, MessageType.ROWS, block_count))
    types = {name: get_column_type(events, name) for name in ("user", "item")}
    types |= {name: STATE_TYPES.get(name, T.DoubleType()) for name in ("value", "hidden", *aggregator.state_columns)}

    def aggregate_block(messages: Iterator[Message]) -> Iterator[pa.Table]:
        return aggregator.aggregate_tables(iterate_payloads(messages), 2 * max_block_rows)

    return to_dataframe(rows, aggregate_block, build_struct_type(**types), is_partitioned_by_id=True)


def compute_weighted_value(weights: Mapping[str, float]) -> Column:
    """Return each event's term in its pair's weighted sum, from the columns `value` and `type`.

    Args:
        weights: The configured weight of each type. It multiplies `value`.

    Returns:
        For a type without a configured weight, `value`, or `-abs(value)` if the type is negative feedback. A return
        therefore cancels a purchase whichever sign its quantity has.
    """
    event_type, value = F.lower("type"), F.col("value")
    letters = F.regexp_replace(event_type, "[^a-z]", "")
    is_negative = ~event_type.isin(*COMMON_POSITIVE_TYPES) & letters.rlike(NEGATIVE_TYPE_PATTERN)
    weighted_value = F.when(is_negative, -F.abs(value)).otherwise(value).cast("double")
    for name, weight in weights.items():
        weighted_value = F.when(event_type == name.lower(), value * float(weight)).otherwise(weighted_value)
    return weighted_value


def apply_exclusions(interactions: DataFrame, lists: Lists) -> DataFrame:
    """Return `interactions` with a `hidden` column that follows `lists.exclude`.

    Without `lists.exclude`, an existing `hidden` column is kept, and otherwise every pair is hidden.

    Raises:
        InputError: If the rules depend on event types or ages, and `strengths` has not applied the same ones.
    """
    has_column = "hidden" in interactions.columns
    exclusion_days = set(get_exclusion_days(lists.exclude).values())
    if lists.exclude and exclusion_days in ({float("inf")}, {float("-inf")}):
        return interactions.withColumn("hidden", F.lit(not lists.allows_repeats))
    if lists.exclude:
        rules = _encode_exclusions(lists)
        if not has_column or interactions.schema["hidden"].metadata.get(EXCLUDE_METADATA_KEY, rules) != rules:
            raise InputError(
                f"lists.exclude = {lists.exclude} needs event types or times, which interactions do not have. "
                "Pass the same Lists to strengths()."
            )
    return interactions.withColumn("hidden", F.coalesce("hidden", F.lit(False)) if has_column else F.lit(True))


def preferences(interactions: DataFrame) -> DataFrame:
    """Return the rows of `interactions` that models are trained on: those whose `value` is not null."""
    return inherit_source(interactions.where(F.col("value").isNotNull()), interactions, non_null_column="value")


def _encode_exclusions(lists: Lists) -> str:
    return json.dumps(get_exclusion_days(lists.exclude), sort_keys=True)


def _get_load_columns(events: DataFrame) -> list[str]:
    return ["load"] if "load" in events.columns else []


def _to_day(time: datetime | None) -> float:
    return time.timestamp() / SECONDS_PER_DAY if time else inf
