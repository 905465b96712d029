"""Reading a release for a fixed sample of its users."""

from math import ceil

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import build_config
from cfspark.config.run_date import get_end_of_day
from cfspark.pipeline.checks import PAIR, ReleaseSample
from cfspark.schemas.models import RecommendRecord, TrainRecord
from cfspark.schemas.releases import IngestRecord, Release
from cfspark.storage.ledger import build_load_filter
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore

MAX_SAMPLE_USERS = 20_000
MAX_SAMPLE_ROWS = 2_000_000


class ReleaseSampler:
    """Reads the same users from any release: those whose hash is a multiple of a modulus.

    Args:
        store: The root.
        release: The release whose size sets the modulus.
    """

    def __init__(self, store: TableStore, release: Release) -> None:
        self.store = store
        self._releases = ReleaseStore(store)
        self._samples: dict[str, ReleaseSample] = {}
        pair_count = self._releases.read_stage_record(release.id, "ingest", IngestRecord).row_count
        slot_count = self._releases.read_stage_record(release.id, "recommend", RecommendRecord).row_count
        user_count = slot_count / build_config(release.config).lists.n
        self._modulus = ceil(max(user_count / MAX_SAMPLE_USERS, (pair_count + slot_count) / MAX_SAMPLE_ROWS))

    def select_users(self, rows: DataFrame) -> DataFrame:
        """Return the `rows` of the sampled users."""
        return rows.where(F.pmod(F.xxhash64("user"), F.lit(self._modulus)) == 0)

    def sample_rows(self, table: str, release: Release, *columns: str) -> pd.DataFrame:
        """Return (user, item) and `columns` of the sampled users in one of the release's tables."""
        return collect_frame(self.select_users(self.store.read_table(table, release.id)).select(*PAIR, *columns))

    def sample_release(self, release: Release) -> ReleaseSample:
        """Return the sampled users' lists, with the whole catalogue."""
        if release.id not in self._samples:
            self._samples[release.id] = ReleaseSample(
                lists=self.sample_rows("recommendations", release, "score", "source"),
                catalogue=collect_frame(self.store.read_table("catalogue", release.id).drop("attributes")),
                user_count=self._releases.read_stage_record(release.id, "train", TrainRecord).stats.user_count,
                ranking=self._releases.read_stage_record(release.id, "recommend", RecommendRecord).strategy,
            )
        return self._samples[release.id]

    def find_active_users(self, old: Release, new: Release) -> pd.Series:
        """Return the sampled users with an event that only one of the two releases could see."""
        timezone = build_config(new.config).timezone
        start_time, end_time = (F.lit(get_end_of_day(day, timezone)) for day in sorted([old.day, new.day]))
        is_between = (F.col("time") >= start_time) & (F.col("time") < end_time)
        is_unshared = build_load_filter(set(old.load_ids) ^ set(new.load_ids))
        events = self.select_users(self.store.read_table("events")).where(is_between | is_unshared)
        return collect_frame(events.select("user").distinct())["user"]

    def find_items_known_as_users(self, release: Release, earlier_release: Release) -> pd.Series:
        """Return the items of `release` whose id is also that of a user of `earlier_release`."""
        items = self.store.read_table("catalogue", release.id).select("item")
        users = self.store.read_table("user_factors", earlier_release.id).select("id")
        matches = users.join(F.broadcast(items), F.col("id").cast("string") == F.col("item").cast("string"))
        return collect_frame(matches.select("item"))["item"]


def collect_frame(rows: DataFrame) -> pd.DataFrame:
    """Return `rows`, which must be few, as a pandas DataFrame."""
    return rows.toArrow().to_pandas()
