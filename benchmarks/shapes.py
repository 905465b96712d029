"""Seeded synthetic play counts: power-law item popularity, log-normal user activity, and latent item clusters."""

from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CLUSTER_COUNT = 200
USERS_PER_FILE = 125_000
LAST_DAY = date(2024, 6, 30)
DAY_COUNT = 182
DEMAND_SPREAD_DAYS = 20


@dataclass(frozen=True)
class Shape:
    """The size and the skew of a synthetic input."""

    user_count: int
    item_count: int
    mean_events_per_user: float  # Repeated events of a pair become its play count.
    popularity_exponent: float = 0.9
    activity_sigma: float = 1.0


SHAPES = {
    "small": Shape(3_000, 2_000, 40),
    "dense": Shape(140_000, 27_000, 78),
    "wide": Shape(1_000_000, 100_000, 21.4),
    "square": Shape(400_000, 250_000, 33, popularity_exponent=0.75, activity_sigma=1.2),
    "9m-events": Shape(300_000, 50_000, 29.5),
    "24m-events": Shape(1_000_000, 100_000, 23.5),
    "10m": Shape(500_000, 100_000, 21.8),
    "100m": Shape(5_000_000, 100_000, 21.8),
}


def generate_events(shape, random):
    """Yield the user and item indices of the events of USERS_PER_FILE users at a time. Pairs repeat."""
    popularity_cdf = np.cumsum((np.arange(shape.item_count) + 10.0) ** -shape.popularity_exponent)
    popularity_cdf /= popularity_cdf[-1]
    for first_user in range(0, shape.user_count, USERS_PER_FILE):
        user_count = min(USERS_PER_FILE, shape.user_count - first_user)
        activity = random.lognormal(-(shape.activity_sigma**2) / 2, shape.activity_sigma, user_count)
        users = np.repeat(np.arange(user_count), np.ceil(activity * shape.mean_events_per_user).astype(int))
        items = np.searchsorted(popularity_cdf, random.random(len(users)))
        # Two events in three move to an item of similar popularity in one of the user's three clusters.
        clusters = random.integers(CLUSTER_COUNT, size=(user_count, 3))[users, random.integers(3, size=len(users))]
        cluster_items = (items - items % CLUSTER_COUNT + clusters) % shape.item_count
        yield users + first_user, np.where(random.random(len(users)) < 2 / 3, cluster_items, items)


def generate_tables(shape, seed=0):
    """Yield shuffled tables of distinct (user, item, value) rows, with USERS_PER_FILE users each."""
    random = np.random.default_rng(seed)
    for users, items in generate_events(shape, random):
        pair_keys, play_counts = np.unique(users * shape.item_count + items, return_counts=True)
        order = random.permutation(len(pair_keys))
        users, items = divmod(pair_keys[order], shape.item_count)
        values = np.log2(1 + play_counts[order]).astype(np.float32)
        yield pa.table({"user": _scramble_ids(users), "item": _scramble_ids(items), "value": values})


def write_timed_events(name, directory):
    """Return the directories of the shape's events before LAST_DAY and on it, generating them on first use.

    The events are (user, item, value, time), in time order within each file. Half are near a day of their item's own.
    """
    paths = [Path(directory, f"{name}-events", part) for part in ("history", "last-day")]
    if (paths[0].parent / "_SUCCESS").exists():
        return paths
    random = np.random.default_rng(0)
    for index, (users, items) in enumerate(generate_events(SHAPES[name], random)):
        items = _scramble_ids(items)
        near_peak = (items + random.normal(0, DEMAND_SPREAD_DAYS, len(items))) % DAY_COUNT
        ages = np.where(random.random(len(items)) < 0.5, near_peak, random.uniform(0, DAY_COUNT, len(items)))
        times = np.datetime64(LAST_DAY + timedelta(1), "us") - np.ceil(ages * 86400).clip(1).astype("timedelta64[s]")
        columns = {"user": _scramble_ids(users), "item": items, "value": np.ones(len(items), np.float32), "time": times}
        for path, mask in zip(paths, (ages > 1, ages <= 1), strict=True):
            path.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table(columns).filter(mask).sort_by("time"), path / f"{path.name}-{index:03}.parquet")
    (paths[0].parent / "_SUCCESS").touch()
    return paths


def write_shape(name, directory, seed=0):
    """Return the Parquet directory of shape `name` under `directory`, generating it on first use."""
    path = Path(directory, name)
    if not (path / "_SUCCESS").exists():
        path.mkdir(parents=True, exist_ok=True)
        for index, table in enumerate(generate_tables(SHAPES[name], seed)):
            pq.write_table(table, path / f"{index:03}.parquet")
        (path / "_SUCCESS").touch()
    return path


def _scramble_ids(indices):
    """Map indices to distinct non-consecutive ids within the 32 bits that MLlib allows."""
    return (indices.astype(np.int64) * 2_654_435_761 % (2**31 - 1)).astype(np.int32)
