"""The tables of the recommend stage, for all placements and all arms of a release."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Config
from cfspark.config.placements import MAIN_PLACEMENT, Placements
from cfspark.data.dataset import Dataset
from cfspark.inference import build_default_list, build_default_lists
from cfspark.models.base import FittedModel
from cfspark.pipeline.stored_model import load_model, read_dataset
from cfspark.pipeline.variants import Arm, list_arms
from cfspark.placements import PlacementEstimator, build_placement_tables
from cfspark.ranking.placements import CONTROL_CATALOGUE
from cfspark.schemas.releases import Release
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore


def build_release_lists(store: TableStore, release: Release, config: Config, dataset: Dataset) -> FittedModel:
    """Return the recommend stage's tables and the control's records. Call `unpersist` once the tables are written.

    Per-user lists come from each user's arm. All other tables come from the control, over all users.

    Args:
        store: The root.
        release: A release whose earlier stages have finished.
        config: Its settings.
        dataset: Its events and catalogue.
    """
    placements, compute = config.resolve_placements(), config.compute
    previous_lists = (
        store.read_table("recommendations", release.parent_id) if _needs_previous_lists(release, config) else None
    )
    shared_models = load_shared_models(store, release.id, placements)
    model = PlacementEstimator(dataset, config, shared_models).fit(list(placements), previous_lists)
    # Trending is built with the default lists. Without variants, all other placements share one pass.
    separate_types = ("group", "user") if release.variant_buckets else ("group",)
    names = [name for name, placement in placements.items() if placement.query_type not in separate_types]
    result = build_placement_tables(model, dataset, placements, names, compute)
    if release.variant_buckets:
        result |= _build_arm_lists(
            store, list_arms(ReleaseStore(store), release, config), dataset, model, previous_lists
        )

    tables = {"popular": build_default_list(model, dataset.catalogue, placements, MAIN_PLACEMENT, compute)}
    if names := [name for name in config.placements if placements[name].kind != "audience"]:
        tables["placement_default_lists"] = build_default_lists(model, dataset.catalogue, placements, names, compute)
    item_scores = [
        rows.select(F.lit(name.removeprefix("item_scores/")).alias("placement"), "item", "score")
        for name, rows in model.tables.items()
        if name.startswith("item_scores/")
    ]
    if item_scores:
        tables["placement_item_scores"] = reduce(DataFrame.union, item_scores)
    if "item_statistics" in model.tables:
        tables["item_statistics"] = model.tables["item_statistics"]
    return result | replace(model, tables=tables)


def load_shared_models(store: TableStore, release_id: str, placements: Placements) -> FittedModel:
    """Return the results of the train stage, and `neighbours` if one of `placements` reads them."""
    is_used = any(placement.uses_neighbours for placement in placements.values())
    return load_model(store, release_id, ["neighbours"] if is_used else [])


def resolve_arm_placements(arm_config: Config, control_config: Config) -> Placements:
    """Return an arm's per-user placements, and the control's others, which all users are shown."""
    control_placements = control_config.resolve_placements()
    return {
        name: placement if placement.query_type == "user" else control_placements[name]
        for name, placement in arm_config.resolve_placements().items()
    }


def select_arm_users(rows: DataFrame, arm: Arm) -> DataFrame:
    """Return the `rows` whose `user` is in `arm`."""
    user_filter = arm.user_filter
    return rows if user_filter is None else rows.where(user_filter)


def union_arm_tables(tables_by_arm: Mapping[str, Mapping[str, DataFrame]], release: Release) -> dict[str, DataFrame]:
    """Combine the equally named tables of the arms of `release`. If it has variants, they gain a `variant` column."""
    control_tables = next(iter(tables_by_arm.values()))
    if not release.variant_buckets:
        return dict(control_tables)
    union = partial(DataFrame.unionByName, allowMissingColumns=True)
    return {
        name: reduce(union, (tables[name].withColumn("variant", F.lit(arm)) for arm, tables in tables_by_arm.items()))
        for name in control_tables
    }


def _needs_previous_lists(release: Release, config: Config) -> bool:
    """Return whether exploration needs the lists of the parent release."""
    configs = config, *map(config.resolve_variant, release.variant_buckets)
    placements = (placement for arm_config in configs for placement in arm_config.resolve_placements().values())
    return bool(release.parent_id) and any(placement.settings.explore for placement in placements)


def _build_arm_lists(
    store: TableStore,
    arms: list[Arm],
    control_dataset: Dataset,
    control_model: FittedModel,
    previous_lists: DataFrame | None,
) -> FittedModel:
    control = arms[0]
    result, tables_by_arm = FittedModel(), {}
    item_scores = {name: rows for name, rows in control_model.tables.items() if name.startswith("item_scores/")}
    control_inputs = FittedModel(item_scores | {CONTROL_CATALOGUE: control_dataset.catalogue})
    for arm in arms:
        placements = resolve_arm_placements(arm.config, control.config)
        names = [name for name, placement in placements.items() if placement.query_type == "user"]
        dataset, model = control_dataset, control_model
        if arm is not control:
            dataset = read_dataset(store, arm.release, arm.config)
            shared_models = load_shared_models(store, arm.release.id, placements) | control_inputs
            model = PlacementEstimator(dataset, arm.config, shared_models, placements).fit(names, previous_lists)
            statistics = {name: rows for name, rows in model.tables.items() if name == "item_statistics"}
            result |= FittedModel(statistics, cleanups=model.cleanups)
        user_factors = select_arm_users(model.tables["user_factors"].withColumnRenamed("id", "user"), arm)
        model |= FittedModel({"user_factors": user_factors.withColumnRenamed("user", "id")})
        dataset = replace(dataset, interactions=select_arm_users(dataset.interactions, arm))
        lists = build_placement_tables(model, dataset, placements, names, arm.config.compute)
        result |= FittedModel(cleanups=lists.cleanups)
        tables_by_arm[arm.name] = lists.tables
    return result | FittedModel(union_arm_tables(tables_by_arm, control.release))
