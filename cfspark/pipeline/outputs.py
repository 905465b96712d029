"""Commands that read the live release and write plain files."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Compute, Config, Source, build_config
from cfspark.config.placements import Placements
from cfspark.config.run_date import RunDate, get_end_of_day
from cfspark.data.catalogue import exclude_blocked_items
from cfspark.data.dataset import aggregate_pairs, preferences
from cfspark.data.markets import build_for_each_market
from cfspark.data.side_information import SideInformation
from cfspark.errors import InputError
from cfspark.filesystem import is_under
from cfspark.inference import build_user_lists, similar
from cfspark.ingest.discovery import qualify_location
from cfspark.ingest.loading import load_events
from cfspark.ingest.pairs import read_pairs
from cfspark.models.base import FittedModel
from cfspark.models.estimators import get_factors
from cfspark.models.factor_model import Factors
from cfspark.models.factors import fold_in_items, fold_in_users
from cfspark.models.ratings import predict, predict_by_neighbours
from cfspark.pipeline.release_lists import (
    load_shared_models,
    resolve_arm_placements,
    select_arm_users,
    union_arm_tables,
)
from cfspark.pipeline.side_files import read_user_files, select_user_tables
from cfspark.pipeline.stored_model import list_unused_item_columns, load_model, load_placement_inputs
from cfspark.pipeline.variants import Arm, list_arms
from cfspark.placements import build_separate_histories, select_placement_rows, validate_catalogue
from cfspark.ranking.placements import CONTROL_CATALOGUE
from cfspark.schemas.exports import Manifest
from cfspark.schemas.models import (
    FactorRecord,
    PlacementsRecord,
    RankingRecord,
    RecommendRecord,
    TreeEnsembleRecord,
    find_record,
    get_record,
)
from cfspark.schemas.releases import Release
from cfspark.schemas.tables import TABLES, get_export_name, get_list_table
from cfspark.storage.export import write_export
from cfspark.storage.lease import lock_root
from cfspark.storage.ledger import build_load_filter
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore

FOLD_IN_SECTIONS = "events", "lists", "placements", "compute"


@dataclass(frozen=True)
class Destination:
    """The directory or URI to write, the file format, and how long to wait for another writer."""

    location: str
    file_format: str = "parquet"
    wait_seconds: float = 0


def validate_destination(store: TableStore, destination: Destination, sources: Sequence[Source]) -> None:
    """Raise InputError if a later load would read `destination` as events."""
    directory = qualify_location(destination.location, lambda: store.spark)
    for source in sources:
        if source.path and is_under(directory, qualify_location(source.path, lambda: store.spark)):
            raise InputError(f"{destination.location} lies in a source, where it would be read as events.")


def export_release(store: TableStore, live: Release, destination: Destination) -> None:
    """Write the result of `build_export`."""
    tables, manifest = build_export(store, live)
    manifest = manifest.copy_with(file_format=destination.file_format)
    write_export(store, tables, destination.location, manifest, destination.wait_seconds)


def build_export(store: TableStore, release: Release) -> tuple[dict[str, DataFrame], Manifest]:
    """Return the tables of `release` by directory, and a Parquet manifest with what `Reader` needs besides them."""
    config = build_config(release.config)
    record = ReleaseStore(store).read_stage_record(release.id, "recommend", RecommendRecord)
    names = [name for name, spec in TABLES.items() if spec.exported and not spec.optional]
    model = load_model(
        store, release.id, [*names, *record.table_row_counts, *(["user_markets"] if config.has_user_markets else [])]
    )
    has_markets = bool(record.placements and record.placements.markets)
    # A table keeps the columns that other releases added.
    unused_columns = [*list_unused_item_columns(config), *([] if release.variant_buckets else ["variant"])]
    unused_columns += [] if has_markets else ["market"]
    tables = {name: model.tables[name].drop(*unused_columns) for name in TABLES if name in model.tables}
    tables = _split_placements(tables, config.resolve_placements(), list_arms(ReleaseStore(store), release, config))
    if "placement_default_lists" in tables:
        default_rows = tables["placement_default_lists"].where(F.col("group").isNull())
        tables["placement_default_lists"] = default_rows.drop("group", "source", "probability")
    manifest = Manifest(
        release_id=release.id,
        day=release.day,
        file_format="parquet",
        tables=list(tables),
        **config.model_dump(mode="json", include={"timezone", "events", "lists"}),
        placements={name: options.model_dump(exclude_defaults=True) for name, options in config.placements.items()},
        placement_record=record.placements,
        user_attributes=list(config.users.attributes) if config.users else [],
        model=get_record(model.records, FactorRecord),
        ranking=find_record(model.records, RankingRecord),
        ranker=find_record(model.records, TreeEnsembleRecord),
    )
    return tables, manifest


def export_predictions(store: TableStore, live: Release, config: Config, path: str, destination: Destination) -> None:
    """Write predictions for the (user, item[, time]) rows of `path`, which has the first source's id columns."""
    ratings = preferences(store.read_table("interactions", live.id))
    id_types = {name: ratings.schema[name].dataType for name in ("user", "item")}
    factors = get_factors(load_model(store, live.id))
    with_times = bool(factors.temporal_biases) and not config.knn
    pairs = read_pairs(store.spark, path, config.sources, id_types, config.timezone, with_times=with_times).drop(
        "value"
    )
    if config.knn:
        predictions = predict_by_neighbours(ratings, pairs, config.knn, config.compute)
    else:
        predictions = predict(factors, pairs)
    _write_tables(store, live, {"predictions": predictions}, destination)


def export_similar(store: TableStore, live: Release, config: Config, side: str, destination: Destination) -> None:
    """Write the nearest neighbours by factors of each of the `side`, which is "users" or "items"."""
    factors = get_factors(load_model(store, live.id))
    vectors = factors.items if side == "items" else factors.users
    vectors = vectors.select("id", F.slice("factors", 1, factors.fit.params.rank).alias("factors"))

    def find_similar_items(catalogue: DataFrame) -> DataFrame:
        among = vectors.join(catalogue.where("eligible").select(F.col("item").alias("id")), "id", "semi")
        return similar(vectors, config.neighbours.k, among=among, compute=config.compute)

    if side == "items":
        record = find_record(load_placement_inputs(store, live.id).records, PlacementsRecord)
        catalogue = store.read_table("catalogue", live.id)
        neighbours = build_for_each_market(catalogue, record.markets if record else (), find_similar_items)
    else:
        neighbours = similar(vectors, config.neighbours.k, compute=config.compute)
    _write_tables(store, live, {f"similar_{side}": neighbours}, destination)


def export_fold_in(
    store: TableStore,
    live: Release,
    config: Config,
    overrides: Mapping[str, Any],
    run_date: RunDate,
    destination: Destination,
) -> None:
    """Load new files, and write per-user lists and vectors for their users, and vectors for their new items.

    Args:
        store: The root.
        live: The release whose model and settings are used.
        config: Supplies the sources.
        overrides: Settings by dotted key. Those under `FOLD_IN_SECTIONS` replace the release's.
        run_date: Later events are ignored.
        destination: Where to write.

    Raises:
        InputError: No event is newer than `live`, or its model was trained by SGD.
    """
    overrides = {key: value for key, value in overrides.items() if key.partition(".")[0] in FOLD_IN_SECTIONS}
    live_config = build_config(live.config, overrides)
    stored_kinds = {name: options.kind for name, options in build_config(live.config).placements.items()}
    for name, options in live_config.placements.items():
        if stored_kinds.get(name) != options.kind:
            raise InputError(f"{live.id} has no placement {name!r} of kind {options.kind}, and fold-in adds none.")
    with lock_root(store, destination.wait_seconds):
        ledger = load_events(store, config.sources, live_config.events, run_date)
    is_new = ~build_load_filter(live.load_ids) | (
        F.col("time") >= F.lit(get_end_of_day(live.day, live_config.timezone))
    )
    new_events = ledger.filter_active_rows(store.read_table("events")).where(is_new)
    if new_events.isEmpty():
        raise InputError(f"No events have arrived since {live.id}.")

    events = ledger.select_events(store.read_table("events"), run_date.day).join(new_events, "user", "semi")
    arms = list_arms(ReleaseStore(store), live, live_config)
    inputs, shared_tables = load_placement_inputs(store, live.id), {}
    side = read_user_files(store, live_config, events)
    if (user_markets := select_user_tables(side, live_config).get("user_markets")) is not None:
        shared_tables["user_markets"] = user_markets.join(new_events, "user", "semi")
        inputs |= FittedModel(dict(shared_tables))
    if live.variant_buckets:
        inputs |= FittedModel({CONTROL_CATALOGUE: store.read_table("catalogue", live.id)})
    with ExitStack() as cleanup:
        tables_by_arm = {}
        for arm in arms:
            placements = resolve_arm_placements(arm.config, live_config)
            model = load_shared_models(store, arm.release.id, placements) | inputs
            ranking = find_record(model.records, RankingRecord)
            settings, until = arm.config, run_date.end_time
            decay_time = (ranking and ranking.reference_time) or until
            history = aggregate_pairs(events, settings.events, settings.lists, until, decay_time, True).persist()
            cleanup.callback(history.unpersist)
            factors, arm_history = get_factors(model), select_arm_users(history, arm)
            if arm is arms[0]:
                shared_tables["item_factors"] = _fold_in_new_items(factors, preferences(history), settings.compute)
            user_factors = _fold_in_users(factors, preferences(arm_history), side, settings.compute)
            histories = build_separate_histories(events, settings.events, placements, until, ranking)
            model |= FittedModel(histories | {"user_factors": user_factors})
            catalogue = exclude_blocked_items(store.read_table("catalogue", arm.release.id), settings.lists)
            validate_catalogue(catalogue, placements)
            names = [name for name, placement in placements.items() if placement.query_type == "user"]
            lists = build_user_lists(model, catalogue, arm_history, placements, names, settings.compute)
            cleanup.callback(lists.unpersist)
            tables_by_arm[arm.name] = {**lists.tables, "user_factors": user_factors}
        tables = union_arm_tables(tables_by_arm, live) | shared_tables
        placements = {name: placements[name] for name in names}
        tables = {"recommendations": tables["recommendations"]} | _split_placements(tables, placements, arms)
        _write_tables(store, live, tables, destination)


def _split_placements(
    tables: dict[str, DataFrame], placements: Placements, arms: Sequence[Arm]
) -> dict[str, DataFrame]:
    """Replace the tables that hold the lists of all `placements` by one table for each."""
    split_tables = "placement_user_lists", "placement_item_lists", "placement_audiences"
    result = {name: rows for name, rows in tables.items() if name not in split_tables}
    for name, placement in placements.items():
        # A placement has the optional columns that it has in any arm.
        all_settings = [arm.config.resolve_placements()[name].settings for arm in arms]
        maxima = {key: max(getattr(settings, key) for settings in all_settings) for key in ("explain", "explore")}
        if placement.query_type == "user":
            placement = replace(placement, settings=placement.settings.model_copy(update=maxima))
        has_markets = "market" in tables[get_list_table(placement)].columns
        result[get_export_name(placement)] = select_placement_rows(tables, placement, has_markets)
    return result


def _fold_in_users(factors: Factors, pairs: DataFrame, side: SideInformation, compute: Compute) -> DataFrame:
    if pairs.join(factors.items.select(F.col("id").alias("item")), "item", "semi").isEmpty():
        return factors.users.limit(0)
    return fold_in_users(factors, pairs, compute, users=side.users, friends=side.friends)


def _fold_in_new_items(factors: Factors, pairs: DataFrame, compute: Compute) -> DataFrame:
    """All events of a new item are newer than the release, so `pairs` holds its whole history."""
    new_item_pairs = pairs.join(factors.items.select(F.col("id").alias("item")), "item", "anti")
    if new_item_pairs.join(factors.users.select(F.col("id").alias("user")), "user", "semi").isEmpty():
        return factors.items.limit(0)
    return fold_in_items(factors, new_item_pairs, compute)


def _write_tables(store: TableStore, live: Release, tables: dict[str, DataFrame], destination: Destination) -> None:
    manifest = Manifest(release_id=live.id, day=live.day, file_format=destination.file_format, tables=list(tables))
    write_export(store, tables, destination.location, manifest, destination.wait_seconds)
