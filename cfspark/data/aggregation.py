"""Events to one interaction per user and item: values are summed, then scaled, then decayed. This needs no Spark.

Each event becomes a *state*, the states of one pair are merged, and a merged state gives the interaction. Merging is
associative, so the stored states of one release and the later events give the interactions of the next.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cfspark.config import Events, Lists
from cfspark.data.feedback import get_type_weight
from cfspark.data.interactions import (
    COUNT_HALF_LIFE_DAYS,
    TIME_COLUMNS,
    EventArrays,
    Interactions,
    PairTimes,
    convert_to_days,
    convert_to_timestamps,
    get_exclusion_days,
)
from cfspark.kernels import Array
from cfspark.kernels.arrays import get_column
from cfspark.kernels.pairs import group_pairs

NET_ZERO = 1e-9  # the rounding error that remains when a return cancels a purchase
MIN_DECAY = 1e-20  # keeps an old pair's value positive in float32
TIMESTAMP_COLUMNS = "first_event_time", "last_event_time"  # in days since the epoch, within a state
OUTPUT_ROWS = 1 << 20
# How the states of a pair are merged, and the value for a pair without a counted event.
REDUCERS: dict[str, tuple[np.ufunc, float]] = {
    "weighted_sum": (np.add, 0),
    "excluded_until": (np.fmax, -np.inf),  # the last day on which an event excludes the item
    "untimed_count": (np.add, 0),  # of counted events without a time, whose age is 0
    "event_count": (np.add, 0),
    "first_event_time": (np.fmin, np.nan),
    "last_event_time": (np.fmax, np.nan),
    "decayed_count": (np.add, 0),  # each event's weight halves from the pair's last event back
}

type States = dict[str, Array]  # float64 columns: some of `REDUCERS`, and for ratings `rating` and `load`


class _Rows(NamedTuple):
    users: pa.Array
    items: pa.Array
    states: States


@dataclass(frozen=True)
class Aggregator:
    """The rules of an aggregation.

    Attributes:
        settings: How values are weighted, scaled and decayed.
        exclude: The value of `lists.exclude`.
        until_day: Ages run from here, in days since the epoch. No event may be later.
        decay_day: The half-life is measured up to here.
        with_times: Whether the interactions have the `TIME_COLUMNS`.
    """

    settings: Events
    exclude: Mapping[str, str | int]
    until_day: float
    decay_day: float
    with_times: bool

    @property
    def is_incremental(self) -> bool:
        """Whether the stored states stay valid on a later day. In a window they do not, and ratings store none."""
        return self.settings.kind == "implicit" and not self.settings.window_days

    @property
    def reads_times(self) -> bool:
        return self._has_time_states or bool(self.settings.window_days) or self._has_exclusion_state

    @cached_property
    def state_columns(self) -> list[str]:
        """The names of the states, besides those of ratings."""
        is_used = {
            "weighted_sum": self.settings.kind == "implicit",
            "excluded_until": self._has_exclusion_state,
            "untimed_count": bool(self.settings.half_life_days),
            **dict.fromkeys(TIME_COLUMNS, self._has_time_states),
        }
        return [name for name in is_used if is_used[name]]

    def convert_events(self, events: EventArrays, loads: Array) -> States:
        """Return the state of each of `events`. Of two ratings with equal times, that with the higher load counts."""
        days, is_counted = events.days, np.ones(len(events.values), bool)
        if self.settings.window_days:
            is_counted = ~(self.until_day - days > self.settings.window_days)
        if self.settings.kind == "ratings":
            states = {"rating": np.where(is_counted, events.values, np.nan), "load": loads.astype(float)}
        else:
            states = {"weighted_sum": _compute_weighted_values(events, self.settings.weights) * is_counted}
            is_counted = states["weighted_sum"] > 0
        if self._has_exclusion_state:
            rules = self._exclusion_days
            max_ages = np.array([rules.get(name.lower(), rules["*"]) for name in events.type_names], float)[
                events.types
            ]
            states["excluded_until"] = np.where(np.isnan(days), np.copysign(np.inf, max_ages), days + max_ages)
        if self.settings.half_life_days:
            states["untimed_count"] = (is_counted & np.isnan(days)).astype(float)
        if self._has_time_states:
            days = np.where(is_counted, days, np.nan)
            states |= {"event_count": is_counted.astype(float), "decayed_count": np.isfinite(days).astype(float)}
            states |= dict.fromkeys(TIMESTAMP_COLUMNS, days)
        return states

    def merge_states(self, states: States, pair_indices: Array, pair_count: int) -> States:
        """Return one state for each pair, from `states` whose pairs are `pair_indices`."""
        merged = _select_latest_ratings(states, pair_indices) if "rating" in states else {}
        for name, (reducer, initial_value) in REDUCERS.items():
            if (values := states.get(name)) is None:
                continue
            if name == "decayed_count":
                ages = np.fmax(merged["last_event_time"][pair_indices] - states["last_event_time"], 0)
                values = values * np.exp2(ages / -COUNT_HALF_LIFE_DAYS)
            merged[name] = np.full(pair_count, float(initial_value))
            reducer.at(merged[name], pair_indices, values)
        return merged

    def compute_values(self, states: States) -> Array:
        """Return the float32 strength or rating of each merged state, or NaN if it is no preference."""
        settings = self.settings
        if settings.kind == "ratings":
            return states["rating"].astype(np.float32)
        sums = states["weighted_sum"]
        values = np.minimum(np.where(sums > NET_ZERO, sums, np.nan), settings.cap or np.inf)
        if settings.scaling != "linear":
            values = np.log1p(values) if settings.scaling == "log" else np.sign(values)
        if settings.half_life_days:
            ages = np.fmax(self.decay_day - states["last_event_time"], 0) * (states["untimed_count"] == 0)
            values *= np.maximum(0.5 ** (ages / settings.half_life_days), MIN_DECAY)
        return values.astype(np.float32)

    def find_excluded_pairs(self, states: States, pair_count: int) -> Array:
        """Return whether each merged state excludes its item from its user's list."""
        if self._has_exclusion_state:
            return states["excluded_until"] >= self.until_day
        return np.full(pair_count, self._exclusion_days["*"] > 0)

    def aggregate_tables(self, tables: Iterable[pa.Table], max_pending_rows: int) -> Iterator[pa.Table]:
        """Yield (user, item, value, hidden) and the `state_columns`, with one row for each pair in `tables`.

        Args:
            tables: Events as (user, item, value, type[, time][, load]), and states as (user, item, `state_columns`).
            max_pending_rows: More rows than this, and than twice the pairs so far, are merged before reading on.
        """
        pending: list[_Rows] = []
        row_count = pair_count = 0
        for table in tables:
            pending.append(_Rows(get_column(table, "user"), get_column(table, "item"), self._read_states(table)))
            row_count += len(table)
            if row_count > max(max_pending_rows, 2 * pair_count):
                pending = [self._merge_rows(pending)]
                row_count = pair_count = len(pending[0].users)
        if not pending:
            return
        users, items, all_states = self._merge_rows(pending)
        for start in range(0, len(users), OUTPUT_ROWS):
            rows = slice(start, start + OUTPUT_ROWS)
            states = {name: values[rows] for name, values in all_states.items()}
            values = pa.array(self.compute_values(states), from_pandas=True)
            columns = [users[rows], items[rows], values, self.find_excluded_pairs(states, len(values))]
            columns += [_encode_state(name, states) for name in self.state_columns]
            yield pa.table(columns, ["user", "item", "value", "hidden", *self.state_columns])

    @property
    def _has_time_states(self) -> bool:
        return self.with_times or bool(self.settings.half_life_days) or self.settings.kind == "ratings"

    @cached_property
    def _exclusion_days(self) -> dict[str, float]:
        return get_exclusion_days(self.exclude)

    @property
    def _has_exclusion_state(self) -> bool:
        return set(self._exclusion_days.values()) not in ({np.inf}, {-np.inf})

    def _read_states(self, table: pa.Table) -> States:
        if "type" not in table.column_names:
            return {name: _decode_state(name, table[name]) for name in self.state_columns}
        types = get_column(table, "type").fill_null("").dictionary_encode()
        days = convert_to_days(table["time"]) if "time" in table.column_names else np.full(len(table), np.nan)
        loads = table["load"].to_numpy() if "load" in table.column_names else np.zeros(len(table))
        no_indices, values = np.empty(0, np.int32), table["value"].to_numpy()
        events = EventArrays(
            no_indices, no_indices, values, days, types.indices.to_numpy(), types.dictionary.to_pylist()
        )
        return self.convert_events(events, loads)

    def _merge_rows(self, pending: list[_Rows]) -> _Rows:
        """Return the merged rows of `pending`, which is cleared to free them early. A null id is one id."""
        users, items = (
            pa.concat_arrays([rows[side] for rows in pending]).dictionary_encode("encode") for side in range(2)
        )
        states = {name: np.concatenate([rows.states.pop(name) for rows in pending]) for name in list(pending[0].states)}
        pending.clear()
        pair_indices, pair_users, pair_items = group_pairs(users.indices.to_numpy(), items.indices.to_numpy())
        states = self.merge_states(states, pair_indices, len(pair_users))
        return _Rows(users.dictionary.take(pair_users), items.dictionary.take(pair_items), states)


def aggregate_events(
    events: EventArrays, settings: Events, lists: Lists, until_day: float, decay_day: float | None = None
) -> Interactions:
    """Return one interaction per pair with an event before `until_day`, sorted by user and item.

    The half-life is measured up to `decay_day`, which defaults to `until_day`.
    """
    aggregator = Aggregator(settings, lists.exclude, until_day, until_day if decay_day is None else decay_day, True)
    events = events.select_events(~(events.days >= until_day))
    pair_indices, users, items = group_pairs(events.users, events.items)
    states = aggregator.convert_events(events, np.arange(len(events.users)))
    states = aggregator.merge_states(states, pair_indices, len(users))
    counts = (states[name].astype(np.float32) for name in ("event_count", "decayed_count"))
    times = PairTimes(*counts, *(states[name] for name in TIMESTAMP_COLUMNS))
    excluded = aggregator.find_excluded_pairs(states, len(users))
    return Interactions(users, items, aggregator.compute_values(states), excluded, times)


def _compute_weighted_values(events: EventArrays, weights: Mapping[str, float]) -> Array:
    """Negative feedback without a configured weight subtracts its absolute value."""
    configured_names = {name.lower() for name in weights}
    type_weights = np.array([get_type_weight(name, weights) for name in events.type_names], float)
    is_configured = np.array([name.lower() in configured_names for name in events.type_names], bool)
    values = np.where(np.isnan(events.values), 0, events.values)
    if (type_weights == 1).all():
        return values
    is_absolute = (~is_configured & (type_weights < 0))[events.types]
    return np.where(is_absolute, np.abs(values), values) * type_weights[events.types]


def _select_latest_ratings(states: States, pair_indices: Array) -> States:
    days = np.nan_to_num(states["last_event_time"], nan=-np.inf)
    ratings = np.nan_to_num(states["rating"], nan=-np.inf)
    order = np.lexsort((ratings, states["load"], days, states["event_count"] > 0, pair_indices))
    latest = order[np.diff(pair_indices[order], append=-1) != 0]
    return {name: states[name][latest] for name in ("rating", "load")}


def _encode_state(name: str, states: States) -> pa.Array:
    if name in TIMESTAMP_COLUMNS:
        return convert_to_timestamps(states[name])
    if name == "decayed_count":
        return pa.array(states[name].astype(np.float32), mask=states[name] == 0)
    return pa.array(states[name].astype(np.int32) if name.endswith("_count") else states[name])


def _decode_state(name: str, column: pa.ChunkedArray) -> Array:
    return convert_to_days(column) if name in TIMESTAMP_COLUMNS else column.fill_null(0).to_numpy().astype(float)
