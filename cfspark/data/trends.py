"""The `trending` table: time statistics of each item, computed from its pairs."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cfspark.data.interactions import PairTimes
from cfspark.kernels import Array
from cfspark.kernels.arrays import encode_ids, lookup_indices

MAX_AGE_DAYS = 1e5  # the age of an event without a time
# Half-lives, in label windows, of a user's latest event with the item. Each user counts once, however many events.
TREND_HALF_LIVES = {"trend_fast": 1 / 16, "trend": 1 / 4, "trend_slow": 1, "trend_slowest": 4}
# Each column of the table after `item`, with the ufunc that combines its values.
TREND_COLUMNS: dict[str, np.ufunc] = {
    **dict.fromkeys(TREND_HALF_LIVES, np.add),
    "adoption": np.add,  # like `trend`, for a user's first event with the item
    "repeat_users": np.add,
    "age_days": np.maximum,
    "idle_days": np.minimum,
}


class TimeScale(NamedTuple):
    """The origin and the unit of all ages."""

    reference_day: float
    window_days: int

    def compute_ages(self, days: Array) -> Array:
        """Return ages in days. Events after `reference_day` have a negative age."""
        return np.fmin(self.reference_day - days, MAX_AGE_DAYS).astype(np.float32)


def compute_trends(item_ids: pa.ChunkedArray, times: PairTimes, scale: TimeScale) -> pa.Table:
    """Return the `trending` table of the pairs whose items are `item_ids`."""
    last_ages = np.maximum(scale.compute_ages(times.last_days), 0)
    first_ages = np.maximum(scale.compute_ages(times.first_days), 0)

    def compute_decay(ages: Array, half_life: float) -> Array:
        return np.exp2(np.maximum(ages / (-half_life * scale.window_days), -100))

    columns = {name: compute_decay(last_ages, half_life) for name, half_life in TREND_HALF_LIVES.items()}
    columns["adoption"] = compute_decay(first_ages, TREND_HALF_LIVES["trend"])
    columns["repeat_users"] = first_ages - last_ages >= 0.5
    return _reduce_by_item(item_ids, columns | {"age_days": first_ages, "idle_days": last_ages})


def merge_trends(tables: Iterable[pa.Table]) -> pa.Table:
    """Combine the `trending` tables of disjoint sets of pairs."""
    table = pa.concat_tables(tables)
    return _reduce_by_item(table["item"], {name: table[name].to_numpy() for name in TREND_COLUMNS})


def align_trends(table: pa.Table, item_ids: pa.Array) -> dict[str, Array]:
    """Return each column of a `trending` table in the order of `item_ids`. An item without pairs is new and idle."""
    rows = lookup_indices(item_ids, table["item"].combine_chunks())
    defaults = {"idle_days": MAX_AGE_DAYS}
    return {name: np.append(table[name].to_numpy(), defaults.get(name, 0))[rows] for name in TREND_COLUMNS}


def compute_shares(counts: Array) -> Array:
    """Return `counts` as fractions of their sum, which makes a sample of users comparable with all of them."""
    return counts / max(counts.sum(), 1e-300)


def _reduce_by_item(item_ids: pa.ChunkedArray, columns: dict[str, Array]) -> pa.Table:
    distinct_ids, indices, _ = encode_ids(item_ids)
    reduced = {"item": distinct_ids}
    for name, combine in TREND_COLUMNS.items():
        values = np.full(len(distinct_ids), MAX_AGE_DAYS if combine is np.minimum else 0.0)
        combine.at(values, indices, columns[name].astype(np.float64))
        reduced[name] = values
    return pa.table(reduced)
