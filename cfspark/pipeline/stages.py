"""The stages that build a release. Each writes its tables and returns the record that marks it finished."""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Config, build_config
from cfspark.config.overrides import flatten_settings
from cfspark.data.catalogue import build_catalogue
from cfspark.data.markets import build_for_each_market, warn_of_unmatched_markets
from cfspark.data.side_information import count_ids, has_attributes
from cfspark.engine.rdd import set_checkpoint_directory
from cfspark.errors import InputError
from cfspark.filesystem import to_uri
from cfspark.inference import similar
from cfspark.models.base import FittedModel
from cfspark.models.estimators import FactorEstimator, NeighbourEstimator, get_factors
from cfspark.models.neighbours import resolve_neighbour_defaults
from cfspark.pipeline.interactions import build_release_interactions
from cfspark.pipeline.release_lists import build_release_lists
from cfspark.pipeline.side_files import read_side_files, select_user_tables, warn_of_unknown_ids
from cfspark.pipeline.stored_model import load_records, read_dataset, save_model
from cfspark.pipeline.validation import get_baseline_day
from cfspark.pipeline.volumes import ALL_SOURCES, compute_volumes
from cfspark.placements import validate_catalogue
from cfspark.ranking.strategies import select_strategy_name
from cfspark.schemas.models import NeighboursRecord, PlacementsRecord, RecommendRecord, TrainRecord, get_record
from cfspark.schemas.releases import IngestRecord, Release
from cfspark.storage.ledger import read_ledger
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore
from cfspark.tracking import Run, Tracker
from cfspark.training import RankingEstimator

log = logging.getLogger(__name__)

WARM_START_KEYS = {"method", "rank", "biases", "nonnegative", "seed"}  # of `[model]`; they must equal the parent's
MAX_REPORTED_NAMES = 10


def run_ingest_stage(store: TableStore, release: Release, config: Config, tracker: Tracker) -> IngestRecord:
    """Write the release's `interactions` and `catalogue`, and the tables of any user and friend files.

    Raises:
        InputError: There is no preference, or no eligible item, or a group or a market is unknown.
    """
    ledger = read_ledger(store).select_loads(release.load_ids)
    events = ledger.select_events(store.read_table("events"), release.day)
    side = read_side_files(store, config, events)
    items = side.items
    interactions, state_digest = build_release_interactions(store, release, config)
    row_count = store.replace_release_rows("interactions", release.id, interactions)

    catalogue = build_catalogue(store.read_table("interactions", release.id), config.lists, items)
    if items is None:
        catalogue = catalogue.withColumn("name", F.lit(None).cast("string"))
    else:
        catalogue = catalogue.join(items.select("item", "name"), "item", "left")
    if not has_attributes(catalogue):
        catalogue = catalogue.withColumn("attributes", F.lit(None).cast("array<string>"))
    store.replace_release_rows("catalogue", release.id, catalogue)
    catalogue = store.read_table("catalogue", release.id)
    pair_count, eligible_count = catalogue.select(F.sum("users"), F.count_if("eligible")).collect()[0]
    if not pair_count:
        window = f" in the {config.events.window_days} days" if config.events.window_days else ""
        raise InputError(f"There are no events to learn from{window} up to {release.day}. Check --date.")
    if not eligible_count:
        raise InputError("No item can be recommended: all are blocked or unavailable.")
    _warn_of_unmatched_names(config.lists.blocked, [*config.events.weights, *config.lists.exclude], events, catalogue)
    validate_catalogue(catalogue, config.resolve_placements())  # before the time that training takes
    for name, rows in select_user_tables(side, config).items():
        store.replace_release_rows(name, release.id, rows)
    id_counts = count_ids(side, store.read_table("interactions", release.id))
    warn_of_unknown_ids(id_counts)
    if config.has_user_markets:
        warn_of_unmatched_markets(catalogue, store.read_table("user_markets", release.id))
    baseline_day = get_baseline_day(store, release)
    volumes = compute_volumes(ledger, events, config.sources, release.day, baseline_day, config.timezone)
    return IngestRecord(
        row_count=row_count,
        pair_count=pair_count,
        eligible_item_count=eligible_count,
        event_counts={day: volume.event_count for day, volume in volumes.get(ALL_SOURCES, {}).items()},
        source_volumes=volumes,
        events_version=store.get_version("events") or 0,
        id_counts=id_counts,
        state_digest=state_digest,
    )


def run_train_stage(store: TableStore, release: Release, config: Config, tracker: Tracker) -> TrainRecord:
    """Fit and write the factors and the ranking, and log them as one MLflow run."""
    parent = _load_parent_model(store, release, config)
    warm_start_id = release.parent_id if parent and "item_factors" in parent.tables else None
    tags = {"release": release.id, "warm_start_from": warm_start_id or ""}
    run = Run(f"train-{release.id}", f"train {release.day}", tags=tags, status="RUNNING")
    tracker.log_run(run)
    set_checkpoint_directory(store.spark, to_uri(store.get_path(f"scratch/{int(time.time())}")))
    dataset = read_dataset(store, release, config)
    model = FittedModel()
    try:
        for estimator in (FactorEstimator(config, _log_iteration), RankingEstimator(config)):
            model |= estimator.fit(dataset, parent)
        record = save_model(store, release.id, model, warm_start_id)
    except Exception:
        tracker.log_run(replace(run, status="FAILED"))
        raise
    finally:
        model.unpersist()

    stats = record.stats
    metrics = {
        "final_loss": record.loss,
        "users": stats.user_count,
        "items": stats.item_count,
        "pairs": stats.pair_count,
    }
    assert record.ranking is not None
    if validation := record.ranking.validation:
        metrics |= {f"validation.{strategy}.ndcg_at_10": ndcg for strategy, ndcg in validation.ndcg.items()}
    params = flatten_settings(config.model_dump(include={"events", "model"}))
    events_version = ReleaseStore(store).read_stage_record(release.id, "ingest", IngestRecord).events_version
    finished_run = replace(
        run,
        params=params | get_factors(model).fit.params.resolved_values,
        metrics=metrics,
        losses=record.losses,
        tags=tags | {"ranking": record.ranking.describe()},
        input_table=(store.get_path("events"), events_version),
        status="FINISHED",
    )
    tracker.log_run(finished_run)
    return record


def run_neighbours_stage(store: TableStore, release: Release, config: Config, tracker: Tracker) -> NeighboursRecord:
    """Write the release's `neighbours`."""
    model = NeighbourEstimator(config).fit(read_dataset(store, release, config), None)
    row_count = store.replace_release_rows("neighbours", release.id, model.tables["neighbours"])
    if not row_count:
        log.warning("No two items are similar. Try a lower neighbours.min_support, or another neighbours.centre.")
    settings = resolve_neighbour_defaults(config.neighbours, config.ratings)
    return NeighboursRecord(row_count=row_count, settings=settings.model_dump())


def run_recommend_stage(store: TableStore, release: Release, config: Config, tracker: Tracker) -> RecommendRecord:
    """Write the lists of all placements and variants, and add the neighbours of items without events."""
    dataset = read_dataset(store, release, config)
    blocked_ids = [item for options in config.placements.values() for item in options.blocked]
    type_names = [name for options in config.placements.values() for name in options.exclude or ()]
    _warn_of_unmatched_names(blocked_ids, type_names, dataset.events, dataset.catalogue)
    if config.items and config.items.attributes:
        find_neighbours = partial(_find_cold_neighbours, store.read_table("item_factors", release.id), config)
        neighbours = build_for_each_market(dataset.catalogue, dataset.markets, find_neighbours)
        store.replace_release_rows("neighbours", release.id, neighbours, predicate="support = 0")
    lists = build_release_lists(store, release, config, dataset)
    try:
        row_counts = store.map_tables(
            lists.tables, lambda name: store.replace_release_rows(name, release.id, lists.tables[name])
        )
    finally:
        lists.unpersist()
    return RecommendRecord(
        row_count=row_counts["recommendations"],
        strategy=select_strategy_name(config.lists, lists.records),
        placements=get_record(lists.records, PlacementsRecord),
        placement_names=list(config.placements),
        table_row_counts=row_counts,
    )


def _find_cold_neighbours(item_factors: DataFrame, config: Config, catalogue: DataFrame) -> DataFrame:
    vectors = catalogue.withColumnRenamed("item", "id").join(item_factors, "id")
    cold, eligible = (vectors.where(condition).select("id", "factors") for condition in ("users = 0", "eligible"))
    neighbours = similar(cold, config.neighbours.k, among=eligible, compute=config.compute)
    return neighbours.withColumnRenamed("id", "item").withColumn("support", F.lit(0))


def _load_parent_model(store: TableStore, release: Release, config: Config) -> FittedModel | None:
    """Return the parent's records, with its item factors if training may start from them."""
    parent = ReleaseStore(store).find_release(release.parent_id) if release.parent_id else None
    if parent is None:
        return None
    parent_config = build_config(parent.config)
    is_same_model = parent_config.ratings == config.ratings and all(
        getattr(parent_config.model, key) == getattr(config.model, key) for key in WARM_START_KEYS
    )
    tables = {}
    if is_same_model and config.model.warm_start and config.model.method != "sgd":
        tables["item_factors"] = store.read_table("item_factors", parent.id)
    return FittedModel(tables, load_records(store, parent.id))


def _log_iteration(iteration: int, loss: float) -> None:
    log.info("  iteration %d, loss %.6g", iteration, loss)


def _warn_of_unmatched_names(
    item_ids: Iterable[str], type_names: Iterable[str], events: DataFrame, catalogue: DataFrame
) -> None:
    """A misspelt id or event type would otherwise have no effect and no message."""
    blocked_ids, event_types = set(item_ids), {name.lower() for name in type_names} - {"*"}
    for description, names, values in (
        ("item for `blocked`", blocked_ids, catalogue.select(F.col("item").cast("string"))),
        ("event type", event_types, events.select("type")),
    ):
        matches = values.where(values[0].isin(*names)).distinct().collect() if names else []
        if unmatched := names - {row[0] for row in matches}:
            log.warning("No %s matches %s.", description, ", ".join(map(repr, sorted(unmatched)[:MAX_REPORTED_NAMES])))
