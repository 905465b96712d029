"""Lists for a history, a cart or attributes that no stored list covers."""

import zlib
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.config import Events
from cfspark.config.placements import (
    MAIN_PLACEMENT,
    Placements,
    ResolvedPlacement,
    describe_unknown_name,
)
from cfspark.data.aggregation import aggregate_events
from cfspark.data.feedback import get_type_weight
from cfspark.data.interactions import DEFAULT_EVENT_TYPE, SECONDS_PER_DAY, EventArrays, Interactions
from cfspark.errors import InputError
from cfspark.kernels import Array
from cfspark.kernels.arrays import to_matrix
from cfspark.ranking.base import ITEM_INDEX_COLUMNS, SOURCE_NAMES, QueryBatch
from cfspark.ranking.placements import PlacementModel, recommend_placements
from cfspark.ranking.recommender import Recommender
from cfspark.ranking.sources import group_neighbours
from cfspark.schemas.exports import Manifest
from cfspark.schemas.ids import format_attributes, normalise_id
from cfspark.schemas.models import FactorRecord, RankingRecord, find_record, get_record
from cfspark.schemas.tables import get_export_name
from cfspark.serving.tables import Row, format_ids, select_market

EVENT_FIELDS = "item", "value", "time", "type"
MAX_CACHED_RECOMMENDERS = 16


class _Event(NamedTuple):
    item_index: int
    value: float
    time: datetime | None
    type: str


class HistoryRecommender:
    """Converts one user's events, or one cart, to a query, and runs the release's placements on it."""

    def __init__(self, manifest: Manifest, tables: dict[str, pa.Table], placements: Placements) -> None:
        self._placements, self._tables = placements, tables
        self._records = records = manifest.get_model_records()
        self._get_base_recommender = lru_cache(MAX_CACHED_RECOMMENDERS)(self._build_recommender)
        self._get_recommender = lru_cache(MAX_CACHED_RECOMMENDERS)(
            lambda name, market, n: self._get_base_recommender(name, market).copy_with_length(n)
        )
        default_market = manifest.placement_record and manifest.placement_record.default_market
        item_ids = self._get_base_recommender(MAIN_PLACEMENT, default_market).items.ids
        self._item_indices = {item: index for index, item in enumerate(format_ids(item_ids).to_pylist())}
        self._settings = Events.model_validate(manifest.events)
        self._factor_record = get_record(records, FactorRecord)
        self._zone = ZoneInfo(manifest.timezone)
        self._release_day = manifest.day
        self._attribute_columns = manifest.user_attributes
        self._attribute_vectors: dict[str, Array] = {}
        if (rows := tables.get("user_attribute_factors")) is not None:
            vectors = to_matrix(rows["factors"], len(self._factor_record.item_gram))
            self._attribute_vectors = dict(zip(rows["id"].to_pylist(), vectors, strict=True))
        ranking = find_record(records, RankingRecord)
        self._decay_day = _convert_to_day(ranking.reference_time) if ranking and ranking.reference_time else None

    def recommend_from(
        self,
        history: object,
        attributes: Mapping[str, object],
        n: int,
        until: datetime | None,
        name: str,
        market: str | None,
    ) -> list[Row]:
        events = [event for event in map(self._parse_event, _list_events(history)) if event.item_index >= 0]
        attribute_vectors = self._find_attribute_vectors(attributes)
        last_day = max([self._release_day, *(event.time.date() for event in events if event.time)])
        until_day = _convert_to_day(self._parse_time(until or last_day + timedelta(1)))
        # The items replace a user id as the seed of the exploration.
        ids = pa.array([zlib.crc32(np.unique([event.item_index for event in events]).tobytes())])

        def get_recommender(placement: ResolvedPlacement) -> Recommender:
            return self._get_recommender(placement.name, market, n if placement.name == name else placement.settings.n)

        def build_queries(placement: ResolvedPlacement, recommender: Recommender) -> QueryBatch:
            if self._factor_record.method == "sgd" and placement.kind == "for_you" and (events or not attributes):
                raise InputError('A user cannot be folded into a model with model.method = "sgd". Use "als".')
            if not events and (attribute_vectors is None or placement.kind != "for_you"):
                return recommender.build_empty_query()
            interactions = self._build_interactions(events, placement, until_day)
            return recommender.build_queries(ids, interactions, None, attribute_vectors)

        ((_, batch),) = recommend_placements(self._placements, [name], get_recommender, build_queries)
        rows = batch["recommendations"].values.to_pylist()
        for rank, row in enumerate(rows, 1):
            source = SOURCE_NAMES[row["source"]]
            row.update(rank=rank, source="fold-in" if source == self._factor_record.method else source)
        return rows

    def _find_attribute_vectors(self, attributes: Mapping[str, object]) -> Array | None:
        columns = {name.casefold(): name for name in self._attribute_columns}
        names = set()
        for column, values in attributes.items():
            if column.casefold() not in columns:
                raise InputError(describe_unknown_name("column of users.attributes", column, self._attribute_columns))
            names |= format_attributes(columns[column.casefold()], values)
        vectors = [self._attribute_vectors[name] for name in sorted(names) if name in self._attribute_vectors]
        return np.stack(vectors) if vectors else None

    def _build_interactions(self, events: list[_Event], placement: ResolvedPlacement, until_day: float) -> Interactions:
        if placement.query_type == "item":
            items = np.unique([event.item_index for event in events]).astype(np.int32)
            ones = np.ones(len(items), np.float32)
            return Interactions(np.zeros_like(items), items, ones, ones > 0, None)
        if event_types := [name.lower() for name in placement.options.event_types]:
            events = [selected for event in events if (selected := self._apply_event_types(event, event_types))]
        now = np.nextafter(until_day, 0)
        arrays = EventArrays(
            users=np.zeros(len(events), np.int32),
            items=np.array([event.item_index for event in events], np.int32),
            values=np.array([event.value for event in events], float),
            days=np.array([_convert_to_day(event.time) if event.time else now for event in events], float),
            types=np.arange(len(events)),
            type_names=[event.type for event in events],
        )
        return aggregate_events(arrays, self._settings, placement.settings, until_day, self._decay_day)

    def _apply_event_types(self, event: _Event, event_types: list[str]) -> _Event | None:
        """Follows `data.dataset.select_event_types`."""
        if event.type.lower() in event_types:
            return event
        if self._settings.kind == "ratings":
            return None
        is_negative = event.value < 0 or get_type_weight(event.type, self._settings.weights) < 0
        return event if is_negative else event._replace(value=0)

    def _build_recommender(self, name: str, market: str | None) -> Recommender:
        placement, tables = self._placements[name], dict(self._tables)
        if "item_statistics" in tables:
            columns = [column for column in ITEM_INDEX_COLUMNS if column in tables["catalogue"].column_names]
            tables["catalogue"] = tables["catalogue"].select(columns).join(tables["item_statistics"], "item")
        if placement.settings.blend:
            pairs = tables["neighbours"].group_by(["item", "neighbour"], use_threads=False)
            pairs = pairs.aggregate([("similarity", "max")])  # a pair may occur in several markets
            tables["neighbours"] = group_neighbours(pairs.rename_columns({"similarity_max": "similarity"}))
        if placement.kind in ("buy_again", "trending"):
            tables[f"item_scores/{name}"] = tables["placement_item_scores"].filter(pc.field("placement") == name)
        if placement.query_type == "item":
            rows = select_market(tables[get_export_name(placement)], market)
            tables[f"item_neighbours/{name}"] = rows.rename_columns({"score": "similarity"})
        return PlacementModel(tables, self._records, market).build_recommender(placement)

    def _parse_event(self, event: Mapping[str, Any]) -> _Event:
        if "item" not in event or not set(event) <= set(EVENT_FIELDS):
            raise InputError(f"The event {event!r} must have the key item, and may have value, time and type.")
        value = event.get("value")
        if value is None:
            value = self._factor_record.stats.max_value if self._settings.kind == "ratings" else 1
        try:
            value = float(value)
            event_time = None if event.get("time") is None else self._parse_time(event["time"])
        except (TypeError, ValueError) as error:
            raise InputError(f"The event {event!r} has an invalid value or time: {error}") from None
        if not np.isfinite(value):
            raise InputError(f"The event {event!r} has a value that is not finite.")
        item_index = self._item_indices.get(normalise_id(event["item"]), -1)
        return _Event(item_index, value, event_time, str(event.get("type") or DEFAULT_EVENT_TYPE))

    def _parse_time(self, value: datetime | date | str) -> datetime:
        """A time without a zone is in the release's `timezone`."""
        if isinstance(value, str):
            value = datetime.fromisoformat(value)
        if not isinstance(value, datetime):
            value = datetime.combine(value, time())
        return value.astimezone(self._zone) if value.tzinfo else value.replace(tzinfo=self._zone)


def _list_events(history: object) -> list[Mapping[str, Any]]:
    if isinstance(history, Mapping):
        return [{"item": item, "value": value} for item, value in history.items()]
    if isinstance(history, str | bytes) or not isinstance(history, Iterable):
        return [{"item": history}]
    return [entry if isinstance(entry, Mapping) else {"item": entry} for entry in history]


def _convert_to_day(value: datetime) -> float:
    return value.timestamp() / SECONDS_PER_DAY
