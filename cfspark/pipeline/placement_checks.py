"""Samples the lists of every placement, market and arm of a release, and checks their invariants."""

from collections import Counter, defaultdict
from functools import cached_property
from math import ceil

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import functions as F

from cfspark.config import Config
from cfspark.config.placements import MAIN_PLACEMENT, Placements, ResolvedPlacement
from cfspark.config.run_date import get_end_of_day
from cfspark.inference import collect_item_index
from cfspark.pipeline.invariants import FAULT_NAMES, ListSample, count_faults
from cfspark.pipeline.release_lists import resolve_arm_placements, select_arm_users
from cfspark.pipeline.sampling import ReleaseSampler, collect_frame
from cfspark.pipeline.stored_model import load_placement_inputs, read_events
from cfspark.pipeline.variants import Arm, list_arms
from cfspark.placements import build_separate_histories
from cfspark.ranking.base import ItemIndex
from cfspark.ranking.placements import ALL_GROUPS, get_history_name
from cfspark.ranking.rules import find_allowed_items
from cfspark.schemas.models import PlacementsRecord, find_record
from cfspark.schemas.releases import CheckResult, Release
from cfspark.storage.releases import ReleaseStore

MAX_SAMPLE_ITEM_ROWS = 500_000
NO_MARKET = ""  # replaces null in the samples


def check_release_lists(
    sampler: ReleaseSampler, release: Release, config: Config, pairs: pd.DataFrame, is_model_finite: bool
) -> list[CheckResult]:
    """Return `finite` and the `FAULT_NAMES` checks of `[lists]`, and one check for each named placement.

    Args:
        sampler: Selects the users.
        release: A release whose tables are written.
        config: Its settings.
        pairs: (user, item, hidden) of the sampled users.
        is_model_finite: Whether the loss and the factors are finite.
    """
    checker = _ReleaseChecker(sampler, release, config, pairs)
    for arm in list_arms(ReleaseStore(sampler.store), release, config):
        checker.check_user_lists(arm)
    checker.check_shared_lists()
    faults, user_count = checker.faults[MAIN_PLACEMENT], pairs["user"].nunique()
    results = [CheckResult(name="finite", passed=is_model_finite and not faults["finite"], detail="factors and scores")]
    for name in FAULT_NAMES:
        detail = f"{faults[name]:,} faults among {user_count:,} users"
        results.append(CheckResult(name=name, passed=not faults[name], detail=detail))
    for name in config.placements:
        descriptions = [f"{fault}: {count:,} faults" for fault, count in checker.faults[name].items() if count]
        detail = "; ".join(descriptions) or f"no faults in {checker.row_counts[name]:,} sampled rows"
        results.append(CheckResult(name=f"placement {name}", passed=not descriptions, detail=detail))
    return results


class _ReleaseChecker:
    """Accumulates the faults and the number of checked rows of each placement."""

    def __init__(self, sampler: ReleaseSampler, release: Release, config: Config, pairs: pd.DataFrame) -> None:
        self._sampler, self._store, self._release, self._config = sampler, sampler.store, release, config
        self._pairs = pairs
        self._placements = config.resolve_placements()
        self._inputs = load_placement_inputs(self._store, release.id)
        self._record = find_record(self._inputs.records, PlacementsRecord) or PlacementsRecord(day=release.day)
        self.faults: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.row_counts: Counter[str] = Counter()

    def check_user_lists(self, arm: Arm) -> None:
        placements = resolve_arm_placements(arm.config, self._config)
        placements = {name: entry for name, entry in placements.items() if entry.query_type == "user"}
        histories = self._sample_histories(arm, placements, by_arm=True)
        items = self._items if arm.release.id == self._release.id else self._read_items(arm.release)
        users = pd.Index(histories["interactions"]["key"].unique())
        for market, keys in users.groupby(self._get_markets(users)).items():
            for placement in placements.values():
                history = histories[get_history_name(placement)]
                is_buy_again = placement.kind == "buy_again"
                ignores_exclusions = is_buy_again and not placement.has_separate_history
                sample = ListSample(
                    pd.Index(keys),
                    self._user_rows[placement.name],
                    None if ignores_exclusions else history[history["hidden"]],
                    self._select_shown_rows(placement, self._user_rows, market, pd.Index(keys)),
                    history[history["value"].notna()] if is_buy_again else None,
                )
                self._count_faults(placement, sample, items, market)

    def check_shared_lists(self) -> None:
        """Check the audiences, and in each market the per-item, per-group and default lists."""
        placements = [self._placements[name] for name in self._config.placements]
        for placement in placements:
            if placement.kind == "audience":
                self._check_audience(placement)
        placements = [placement for placement in placements if placement.kind != "audience"]
        if self._record.markets or placements:
            placements.append(self._placements[MAIN_PLACEMENT])
        for market in (NO_MARKET, *self._record.markets) if placements else ():
            default_rows = _split_by_placement(self._default_rows, market)
            for placement in placements:
                self._check_default_lists(placement, default_rows, market)
            if item_placements := [placement for placement in placements if placement.query_type == "item"]:
                self._check_item_lists(item_placements, market)

    def _check_default_lists(self, placement: ResolvedPlacement, rows: dict[str, pd.DataFrame], market: str) -> None:
        keys = pd.Index([ALL_GROUPS])
        sample = ListSample(keys, rows[placement.name], None, self._select_shown_rows(placement, rows, market, keys))
        self._count_faults(placement, sample, self._items, market)
        if placement.options.by_group:
            keys = pd.Index(self._items.group_labels.names)
            item_indices, group_indices = self._items.groups.nonzero()
            members = pd.DataFrame({"key": keys[group_indices], "item": self._items.ids.take(item_indices).to_pandas()})
            shown_rows = self._select_shown_rows(placement, rows, market, keys)
            self._count_faults(placement, ListSample(keys, sample.rows, None, shown_rows, members), self._items, market)

    def _check_item_lists(self, placements: list[ResolvedPlacement], market: str) -> None:
        rows = _split_by_placement(self._item_rows, market)
        is_query = self._items.find_market_items(market or None) & self._is_sampled_item
        keys = pd.Index(self._items.ids.filter(is_query).to_pandas())
        for placement in placements:
            shown_rows = self._select_shown_rows(placement, rows, market, keys)
            sample = ListSample(keys, rows[placement.name], pd.DataFrame({"key": keys, "item": keys}), shown_rows)
            self._count_faults(placement, sample, self._items, market)

    def _check_audience(self, placement: ResolvedPlacement) -> None:
        control = list_arms(ReleaseStore(self._store), self._release, self._config)[0]
        history = self._sample_histories(control, {placement.name: placement}, False)[get_history_name(placement)]
        table = self._store.read_table("placement_audiences", self._release.id)
        rows = collect_frame(self._sampler.select_users(table.where(F.col("placement") == placement.name)))
        rows = rows.rename(columns={"user": "key"}).fillna({"market": NO_MARKET})
        is_chosen = find_allowed_items(self._items, placement.settings)
        if placement.options.items:
            is_chosen &= self._items.find_items(placement.options.items)
        faults = self.faults[placement.name]
        for market, market_rows in rows.groupby("market"):
            allowed_ids = self._items.ids.filter(is_chosen & self._items.find_market_items(str(market) or None))
            is_in_market = self._get_markets(pd.Index(market_rows["key"])) == market
            faults["blocked items"] += int((~market_rows["item"].isin(allowed_ids.to_pandas()) | ~is_in_market).sum())
        faults["finite"] += int((~np.isfinite(rows["score"])).sum())
        faults["seen items"] += len(rows.merge(history[history["hidden"]], on=["key", "item"]))
        faults["repeated items"] += int(rows.duplicated(["key", "item"]).sum())
        faults["list length"] += int((rows["rank"] > placement.settings.n).sum())
        self.row_counts[placement.name] += len(rows)

    def _count_faults(self, placement: ResolvedPlacement, sample: ListSample, items: ItemIndex, market: str) -> None:
        self.faults[placement.name].update(count_faults(sample, items, placement.settings, market or None))
        self.row_counts[placement.name] += int(sample.rows["key"].isin(sample.keys).sum())

    def _select_shown_rows(
        self, placement: ResolvedPlacement, rows: dict[str, pd.DataFrame], market: str, keys: pd.Index
    ) -> pd.DataFrame | None:
        """Return the (key, item) of the placements that `placement` is distinct from."""
        parts = []
        for other in (self._placements[name] for name in placement.settings.distinct_from):
            if other.kind == "trending" and not other.options.by_group:
                trending_items = _split_by_placement(self._default_rows, market)[other.name][["item"]]
                parts.append(pd.DataFrame({"key": keys}).merge(trending_items, "cross"))
            else:
                parts.append(rows[other.name][["key", "item"]])
        return pd.concat(parts) if parts else None

    def _sample_histories(self, arm: Arm, placements: Placements, by_arm: bool) -> dict[str, pd.DataFrame]:
        """Return (key, item, hidden[, value]) of the sampled users, or with `by_arm` of those in `arm`, by table."""
        tables, histories = {}, {"interactions": self._pairs}
        if self._release.variant_buckets or any(placement.kind == "buy_again" for placement in placements.values()):
            tables["interactions"] = self._store.read_table("interactions", arm.release.id)
        if any(placement.has_separate_history for placement in placements.values()):
            events = self._sampler.select_users(read_events(self._store, self._release))
            until = get_end_of_day(self._release.day, self._config.timezone)
            tables |= build_separate_histories(events, arm.config.events, placements, until, None)
        for name, table in tables.items():
            rows = self._sampler.select_users(select_arm_users(table, arm) if by_arm else table)
            histories[name] = collect_frame(rows.select("user", "item", "hidden", "value"))
        return {name: rows.rename(columns={"user": "key"}) for name, rows in histories.items()}

    def _get_markets(self, users: pd.Index) -> np.ndarray:
        return self._user_markets.reindex(users).fillna(self._record.default_market or NO_MARKET).to_numpy()

    def _read_items(self, release: Release) -> ItemIndex:
        return collect_item_index(self._store.read_table("catalogue", release.id), self._inputs.tables)

    @cached_property
    def _items(self) -> ItemIndex:
        if "item_statistics" in self._inputs.tables:
            return self._read_items(self._release)
        return ItemIndex.from_catalogue(pa.Table.from_pandas(self._sampler.sample_release(self._release).catalogue))

    @cached_property
    def _user_markets(self) -> pd.Series:
        if not self._config.has_user_markets:
            return pd.Series(dtype=object)
        rows = self._sampler.select_users(self._store.read_table("user_markets", self._release.id))
        return collect_frame(rows).set_index("user")["market"]

    @cached_property
    def _user_rows(self) -> dict[str, pd.DataFrame]:
        rows = self._sampler.sample_release(self._release).lists.assign(placement=MAIN_PLACEMENT)
        if any(self._placements[name].query_type == "user" for name in self._config.placements):
            columns = "score", "source", "placement"
            rows = pd.concat([rows, self._sampler.sample_rows("placement_user_lists", self._release, *columns)])
        return _split_by_placement(rows.rename(columns={"user": "key"}))

    @cached_property
    def _default_rows(self) -> pd.DataFrame:
        rows = self._store.read_table("popular", self._release.id).withColumn("placement", F.lit(MAIN_PLACEMENT))
        if any(options.kind != "audience" for options in self._config.placements.values()):
            rows = rows.unionByName(self._store.read_table("placement_default_lists", self._release.id), True)
        frame = collect_frame(rows).reindex(columns=["placement", "market", "group", "item", "score", "source"])
        frame = frame.astype({"market": object, "group": object})
        return frame.fillna({"market": NO_MARKET, "group": ALL_GROUPS}).rename(columns={"group": "key"})

    @cached_property
    def _is_sampled_item(self) -> np.ndarray:
        slot_count = sum(entry.settings.n for entry in self._placements.values() if entry.query_type == "item")
        row_count = len(self._items) * slot_count * (len(self._record.markets) + 1)
        return np.arange(len(self._items)) % ceil(row_count / MAX_SAMPLE_ITEM_ROWS) == 0

    @cached_property
    def _item_rows(self) -> pd.DataFrame:
        sampled_items = self._store.spark.createDataFrame(
            pa.table({"item": self._items.ids.filter(self._is_sampled_item)})
        )
        rows = self._store.read_table("placement_item_lists", self._release.id)
        frame = collect_frame(rows.join(F.broadcast(sampled_items), "item", "semi"))
        return frame.fillna({"market": NO_MARKET}).rename(columns={"item": "key", "neighbour": "item"})


def _split_by_placement(rows: pd.DataFrame, market: str | None = None) -> dict[str, pd.DataFrame]:
    """Return the `rows` of `market`, or all for None, by placement. A placement without rows has an empty frame."""
    if market is not None:
        rows = rows[rows["market"] == market]
    return defaultdict(lambda: rows[:0], {str(name): part for name, part in rows.groupby("placement")})
