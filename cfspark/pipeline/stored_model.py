"""A release's `Dataset` and `FittedModel`, to and from its tables and records."""

from collections.abc import Iterable
from typing import Any

from pyspark.sql import DataFrame

from cfspark.config import Config
from cfspark.config.run_date import get_end_of_day
from cfspark.data.dataset import Dataset
from cfspark.data.markets import add_markets
from cfspark.engine.frames import inherit_source
from cfspark.models.base import FittedModel
from cfspark.schemas.base import Record
from cfspark.schemas.models import (
    FactorRecord,
    GramsRecord,
    HyperparametersRecord,
    RankingRecord,
    RecommendRecord,
    TemporalRecord,
    TrainingRecord,
    TrainRecord,
    TreeEnsembleRecord,
    find_record,
    get_record,
)
from cfspark.schemas.releases import Release
from cfspark.storage.ledger import read_ledger
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore


def read_events(store: TableStore, release: Release) -> DataFrame:
    """Return the events that `release` was built from."""
    ledger = read_ledger(store).select_loads(release.load_ids)
    events = ledger.select_events(store.read_table("events"), release.day)
    # Without the column `time`, nothing scans the events for their times.
    return events if any(load.has_times for load in ledger.loads) else events.drop("time")


def read_dataset(store: TableStore, release: Release, config: Config) -> Dataset:
    """Return the events of `release`, with the tables of its ingest stage."""
    interactions, catalogue = (store.read_table(name, release.id) for name in ("interactions", "catalogue"))
    unused_columns = list_unused_item_columns(config) + (
        [] if config.items and config.items.attributes else ["attributes"]
    )
    catalogue = inherit_source(catalogue.drop(*unused_columns), catalogue)
    dataset = Dataset(
        read_events(store, release),
        interactions,
        catalogue,
        get_end_of_day(release.day, config.timezone),
        config.timezone,
        user_attributes=store.read_table("user_attributes", release.id) if config.has_user_attributes else None,
        friends=store.read_table("friends", release.id) if config.friends else None,
    )
    if "markets" not in catalogue.columns:
        return dataset
    if config.users is None:
        return add_markets(dataset, None, None)
    return add_markets(dataset, store.read_table("user_markets", release.id), config.users.default_market)


def list_unused_item_columns(config: Config) -> list[str]:
    """Return the optional columns of `catalogue` that `config` does not fill. Other releases may have added them."""
    return [name for name in ("markets", "released") if not getattr(config.items, name, None)]


def load_placement_inputs(store: TableStore, release_id: str) -> FittedModel:
    """Return the tables and the record that the recommend stage fitted for the placements and their rules."""
    record = ReleaseStore(store).read_stage_record(release_id, "recommend", RecommendRecord)
    tables = {}
    if "item_statistics" in record.table_row_counts:
        tables["item_statistics"] = store.read_table("item_statistics", release_id)
    if "placement_item_scores" in record.table_row_counts:
        scores = store.read_table("placement_item_scores", release_id)
        for name in record.placement_names:
            tables[f"item_scores/{name}"] = scores.where(scores["placement"] == name).drop("placement")
    return FittedModel(tables, {"placements": record.placements} if record.placements else {})


def save_model(store: TableStore, release_id: str, model: FittedModel, warm_start_id: str | None) -> TrainRecord:
    """Write the tables and records of the train stage, and return the record that marks it finished."""
    for name, table in model.tables.items():
        store.replace_release_rows(name, release_id, table)
    releases = ReleaseStore(store)
    factors, training = get_record(model.records, FactorRecord), get_record(model.records, TrainingRecord)
    releases.write_stage_record(release_id, "grams", GramsRecord(users=training.user_gram, items=factors.item_gram))
    if trees := find_record(model.records, TreeEnsembleRecord):
        releases.write_stage_record(release_id, "ranker", trees)
    return TrainRecord(
        **_get_hyperparameters(factors),
        losses=training.losses,
        loss=training.loss,
        warm_start_id=warm_start_id,
        ranking=get_record(model.records, RankingRecord),
        temporal=find_record(model.records, TemporalRecord),
    )


def load_records(store: TableStore, release_id: str) -> dict[str, Record]:
    """Return the records of a release's model. A release of format 1 has no `ranking`."""
    releases = ReleaseStore(store)
    train = releases.read_stage_record(release_id, "train", TrainRecord)
    grams = releases.read_stage_record(release_id, "grams", GramsRecord)
    records: dict[str, Record] = {
        "factors": FactorRecord(**_get_hyperparameters(train), item_gram=grams.items),
        "training": TrainingRecord(losses=train.losses, loss=train.loss, user_gram=grams.users),
    }
    if train.temporal:
        records["temporal"] = train.temporal
    if train.ranking:
        records["ranking"] = train.ranking
        if train.ranking.strategy == "ranker":
            records["ranker"] = releases.read_stage_record(release_id, "ranker", TreeEnsembleRecord)
    return records


def load_model(store: TableStore, release_id: str, table_names: Iterable[str] = ()) -> FittedModel:
    """Return the records and tables of a release's train stage, and the further tables `table_names`."""
    records = load_records(store, release_id)
    names = ["user_factors", "item_factors", *table_names]
    if (ranking := find_record(records, RankingRecord)) and ranking.strategy in ("ranker", "trending"):
        names.append("trending")
    if get_record(records, FactorRecord).objective.user_attribute_reg:
        names.append("user_attribute_factors")
    if (temporal := find_record(records, TemporalRecord)) and temporal.is_used:
        names += ["item_period_biases", "user_drifts"]
    return FittedModel({name: store.read_table(name, release_id) for name in dict.fromkeys(names)}, records)


def _get_hyperparameters(record: HyperparametersRecord) -> dict[str, Any]:
    return {name: getattr(record, name) for name in HyperparametersRecord.model_fields}
