"""Events and interactions as NumPy arrays, with users and items as dense indices."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.kernels import Array
from cfspark.kernels.arrays import lookup_indices

SECONDS_PER_DAY = 86400
COUNT_HALF_LIFE_DAYS = 60  # of `decayed_count`
DEFAULT_EVENT_TYPE = "event"
TIME_COLUMNS = "event_count", "decayed_count", "first_event_time", "last_event_time"


class EventArrays(NamedTuple):
    """One entry per event. Of two ratings with equal times, the later entry counts."""

    users: Array
    items: Array
    values: Array
    days: Array  # since the epoch; NaN without a time
    types: Array  # indices into `type_names`
    type_names: list[str]

    def select_events(self, mask: Array) -> EventArrays:
        return EventArrays(*(column[mask] for column in self[:-1]), self.type_names)  # type: ignore[call-arg, arg-type]


class PairTimes(NamedTuple):
    """`TIME_COLUMNS` for each pair. Times are days since the epoch, and NaN if the pair's events have none."""

    event_counts: Array
    decayed_counts: Array
    first_days: Array
    last_days: Array

    def select_pairs(self, indices: Array | slice) -> PairTimes:
        return PairTimes(*(column[indices] for column in self))


class Interactions(NamedTuple):
    """One entry per pair. An index of -1 marks an unknown user or item."""

    users: Array
    items: Array
    values: Array | None  # NaN where the pair is not a preference
    excluded: Array
    times: PairTimes | None


def convert_interactions(table: pa.Table, user_indices: Array, item_ids: pa.Array) -> Interactions:
    """Convert rows of (item, hidden[, value][, `TIME_COLUMNS`]), whose users are `user_indices`, to arrays."""
    values = table["value"].to_numpy() if "value" in table.column_names else None
    times = convert_pair_times(table) if "last_event_time" in table.column_names else None
    items = lookup_indices(table["item"], item_ids)
    return Interactions(user_indices, items, values, table["hidden"].to_numpy(), times)


def convert_pair_times(table: pa.Table) -> PairTimes:
    """Convert the `TIME_COLUMNS` of `table` to arrays. With only `last_event_time`, each pair has that one event."""
    last_days = convert_to_days(table["last_event_time"])
    if "event_count" not in table.column_names:
        ones = np.ones(len(table), np.float32)
        return PairTimes(ones, ones, last_days, last_days)
    event_counts = table["event_count"].fill_null(0).to_numpy().astype(np.float32)
    decayed_counts = table["decayed_count"].fill_null(0).to_numpy()
    return PairTimes(event_counts, decayed_counts, convert_to_days(table["first_event_time"]), last_days)


def convert_to_days(timestamps: pa.ChunkedArray) -> Array:
    """Return microsecond `timestamps` as days since the epoch, with NaN for null."""
    return pc.cast(timestamps.cast(pa.int64()), pa.float64(), safe=False).to_numpy() / (1e6 * SECONDS_PER_DAY)


def convert_to_timestamps(days: Array) -> pa.Array:
    """Return `days` since the epoch as microsecond timestamps, with null for NaN."""
    is_null = np.isnan(days)
    microseconds = np.rint(np.where(is_null, 0, days) * (1e6 * SECONDS_PER_DAY)).astype(np.int64)
    return pa.array(microseconds, pa.timestamp("us", "UTC"), mask=is_null if is_null.any() else None)


def get_exclusion_days(exclude: Mapping[str, str | int]) -> dict[str, float]:
    """Return, by lower-case event type and for `*`, the maximum age of an event that excludes its item."""
    named_rules = {"all": np.inf, "none": -np.inf}
    rules = {"*": "all"} | dict(exclude)
    return {name.lower(): named_rules[rule] if isinstance(rule, str) else rule for name, rule in rules.items()}
