"""Runs the placements on each block of queries. Every block receives the model, and no candidate is shuffled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.block_inference import get_max_model_bytes, run_blocks
from cfspark.config import Compute, Lists
from cfspark.config.placements import MAIN_PLACEMENT, Placements, resolve_placements, select_with_dependencies
from cfspark.data.catalogue import build_catalogue
from cfspark.data.columns import (
    build_struct_type,
    compute_dot_product,
    get_column_type,
    select_pairs,
    validate_id_columns,
)
from cfspark.data.dataset import apply_exclusions
from cfspark.engine.frames import inherit_source
from cfspark.engine.partitioning import SizeEstimate, choose_num_blocks
from cfspark.engine.rdd import count_cores
from cfspark.errors import InputError
from cfspark.models.base import FittedModel
from cfspark.models.estimators import convert_factors
from cfspark.models.factor_model import Factors
from cfspark.ranking.base import ITEM_INDEX_COLUMNS, ItemIndex
from cfspark.ranking.blocks import BlockRecommender
from cfspark.ranking.placements import (
    CONTROL_CATALOGUE,
    get_history_name,
    get_placement_tables,
    select_placement_strategy,
)
from cfspark.ranking.rules import validate_rule_names
from cfspark.ranking.strategies import count_candidates, get_interaction_columns
from cfspark.schemas.models import FactorRecord, PlacementsRecord, TrainingRecord, find_record, get_record
from cfspark.schemas.tables import get_list_table

BYTES_PER_PAIR_COLUMN = 16  # at the peak of building a block's queries
MAX_SINGLE_BLOCK_PAIRS = 200_000


def recommend(
    interactions: DataFrame,
    factors: Factors | None = None,
    settings: Lists | None = None,
    *,
    neighbours: DataFrame | None = None,
    users: DataFrame | None = None,
    items: DataFrame | None = None,
    compute: Compute | None = None,
) -> DataFrame:
    """Return each user's exact top n by the given models, filled from popularity.

    Interactions have no event times. For time-aware lists, use `fit_models(events).recommend()`.

    Args:
        interactions: Rows of (user, item[, value][, hidden]). Without `hidden`, every pair is excluded.
        factors: Without factors, `neighbours` rank the items; without either, popularity does.
        settings: The length of the lists and their rules.
        neighbours: The result of `item_neighbours`.
        users: Its column `user` selects the users. By default, those of `interactions`. It may have a `market`.
        items: Rows of (item[, available][, group][, markets]).
        compute: The number of blocks and the memory budget.

    Returns:
        Rows of (user, item, rank, score, source[, because][, probability]).

    Raises:
        InputError: If `settings` need a model that is not given, name an unknown group, or have a rule that needs
            event times or types.
    """
    settings = settings or Lists()
    validate_id_columns(interactions)
    model = FittedModel({} if neighbours is None else {"neighbours": neighbours})
    if factors is None:
        settings = settings.copy_with(blend=1)
    elif settings.blend and neighbours is None:
        raise InputError(f"lists.blend = {settings.blend} needs `neighbours`.")
    else:
        model |= convert_factors(factors)
    catalogue = build_catalogue(interactions, settings, items)
    if settings.groups or settings.blocked_groups:
        validate_rule_names(collect_item_index(catalogue, {}), resolve_placements(settings))
    model |= FittedModel(records={"placements": PlacementsRecord(day=datetime.now(UTC).date())})
    if users is not None and "market" in users.columns:
        user_ids = F.col("user").cast(get_column_type(interactions, "user"))
        model |= FittedModel({"user_markets": users.select(user_ids, F.col("market").cast("string")).dropna()})
    return build_lists(
        model, catalogue, apply_exclusions(interactions, settings), settings, compute or Compute(), users
    )


def build_lists(
    model: FittedModel,
    catalogue: DataFrame,
    interactions: DataFrame,
    settings: Lists,
    compute: Compute,
    users: DataFrame | None = None,
) -> DataFrame:
    """Like `recommend`, from a fitted `model`, its `catalogue`, and the result of `build_interactions`."""
    placements = resolve_placements(settings)
    lists = build_user_lists(model, catalogue, interactions, placements, [MAIN_PLACEMENT], compute, users)
    return lists.tables["recommendations"]


def build_user_lists(
    model: FittedModel,
    catalogue: DataFrame,
    interactions: DataFrame,
    placements: Placements,
    names: Sequence[str],
    compute: Compute,
    users: DataFrame | None = None,
) -> FittedModel:
    """Make the per-user lists and the audiences of the placements `names` in one pass over the users.

    Args:
        model: The fitted models, with the inputs of the placements.
        catalogue: The model's catalogue.
        interactions: The result of `build_interactions`.
        placements: All placements.
        names: The placements to build.
        compute: The number of blocks and the memory budget.
        users: Its column `user` selects the users. By default, those of `interactions`.

    Returns:
        Those of `recommendations`, `placement_user_lists` and `placement_audiences` that `names` call for. If there
        are several, they share a cache, which `unpersist` frees.

    Raises:
        InputError: A rule cannot be applied to `model`.
    """
    placements = select_with_dependencies(placements, names)
    model_tables = _select_model_tables(model, catalogue, placements)
    block_tables = _select_histories(model, interactions, placements)
    record = find_record(model.records, FactorRecord)
    if "item_factors" in model_tables:
        block_tables["user_factors"] = model.tables["user_factors"]
    if "user_markets" in model.tables:
        block_tables["user_markets"] = model.tables["user_markets"].select("user", "market")

    pairs = block_tables["interactions"]
    user_type, item_type = get_column_type(pairs, "user"), get_column_type(catalogue, "item")
    if record:
        # Each pair that was not trained on, such as one before the window, may add a user.
        stats, pair_count = record.stats, interactions.count()
        size = SizeEstimate(pair_count, stats.user_count + max(pair_count - stats.pair_count, 0), stats.item_count)
    else:
        counts = F.count("*"), F.approx_count_distinct("user"), F.approx_count_distinct("item")
        size = SizeEstimate(*pairs.select(*counts).collect()[0])
    column_count = sum(len(table.columns) for table in block_tables.values() if "hidden" in table.columns)
    if users is not None:
        users = users.select(F.col("user").cast(user_type)).dropna().distinct()
        for name, table in block_tables.items():
            block_tables[name] = table.join(users.toDF(table.columns[0]), table.columns[0], "semi")
        block_tables["interactions"] = add_empty_histories(block_tables["interactions"], users)
    block_count = _choose_block_count(catalogue, column_count, size, len(record.item_gram) if record else 1, compute)

    text, schemas = T.StringType(), {}
    for table_name in dict.fromkeys(get_list_table(placements[name]) for name in names):
        settings = [placements[name].settings for name in names if get_list_table(placements[name]) == table_name]
        lists = _build_list_type(item_type, settings)
        schemas[table_name] = {
            "recommendations": build_struct_type(user=user_type, lists=lists),
            "placement_user_lists": build_struct_type(placement=text, user=user_type, lists=lists),
            "placement_audiences": build_struct_type(
                placement=text, market=text, item=item_type, user=user_type, score=T.FloatType()
            ),
        }[table_name]
    recommender = _create_block_recommender(model, placements, names, compute)
    result = run_blocks(recommender.recommend_for_users, model_tables, block_tables, block_count, schemas, compute)
    tables = {
        name: select_top_audiences(rows, placements) if name == "placement_audiences" else rows
        for name, rows in result.tables.items()
    }
    return replace(result, tables=tables)


def add_empty_histories(interactions: DataFrame, users: DataFrame) -> DataFrame:
    """Add a row without an item for each `user` of `users`, so that one without a history also gets a list."""
    return interactions.unionByName(users.withColumn("hidden", F.lit(False)), allowMissingColumns=True)


def select_top_audiences(rows: DataFrame, placements: Placements) -> DataFrame:
    """Return `placement_audiences` from `rows`, which are the audiences within disjoint sets of users."""
    window = Window.partitionBy("placement", "market", "item").orderBy(F.desc("score"), "user")
    lengths = F.create_map(*(F.lit(value) for name, entry in placements.items() for value in (name, entry.settings.n)))
    ranked_rows = rows.select("placement", "market", "item", "user", F.row_number().over(window).alias("rank"), "score")
    return ranked_rows.where(F.col("rank") <= lengths[F.col("placement")])


def build_item_lists(
    model: FittedModel, catalogue: DataFrame, placements: Placements, names: Sequence[str], compute: Compute
) -> DataFrame:
    """Return `placement_item_lists` for the per-item placements `names`. The arguments are as in `build_user_lists`."""
    placements = select_with_dependencies(placements, names)
    model_tables = _select_model_tables(model, catalogue, placements)
    block_tables = {name: model_tables.pop(name) for name in list(model_tables) if name.startswith("item_neighbours/")}
    block_tables["query_items"] = catalogue.select("item")
    record = get_record(model.records, FactorRecord)
    item_count = record.stats.item_count
    candidate_count = item_count * sum(count_candidates(placement.settings) for placement in placements.values())
    size = SizeEstimate(candidate_count, item_count, item_count)
    block_count = _choose_block_count(catalogue, 3, size, record.rank, compute)
    item_type = get_column_type(catalogue, "item")
    lists = _build_list_type(item_type, [placements[name].settings for name in names])
    schemas = {
        "placement_item_lists": build_struct_type(
            placement=T.StringType(), market=T.StringType(), query=item_type, lists=lists
        )
    }
    recommender = _create_block_recommender(model, placements, names, compute)
    result = run_blocks(recommender.recommend_for_items, model_tables, block_tables, block_count, schemas, compute)
    rows = result.tables["placement_item_lists"]
    return inherit_source(
        rows.withColumnRenamed("item", "neighbour").withColumnRenamed("query", "item"), rows, rows.columns
    )


def build_default_lists(
    model: FittedModel, catalogue: DataFrame, placements: Placements, names: Sequence[str], compute: Compute
) -> DataFrame:
    """Return `placement_default_lists` for the placements `names`. The arguments are as in `build_user_lists`."""
    placements = {
        name: replace(placement, settings=placement.settings.model_copy(update={"explain": 0}))
        for name, placement in select_with_dependencies(placements, names).items()
    }
    model_tables = _select_model_tables(model, catalogue, placements)
    # An empty history retrieves nothing from these tables.
    unread_names = [
        name for name in model_tables if name.startswith(("item_factors", "neighbours", "item_neighbours/"))
    ]
    settings = [placements[name].settings for name in names if placements[name].kind == "trending"]
    text, lists = T.StringType(), _build_list_type(get_column_type(catalogue, "item"), settings)
    schemas = {"placement_default_lists": build_struct_type(placement=text, market=text, group=text, lists=lists)}
    recommender = _create_block_recommender(model, placements, names, compute)
    result = run_blocks(recommender.recommend_defaults, model_tables, {}, 1, schemas, compute, unread_names)
    return result.tables["placement_default_lists"]


def build_default_list(
    model: FittedModel, catalogue: DataFrame, placements: Placements, name: str, compute: Compute
) -> DataFrame:
    """Return the rows (item, rank, score[, market]) that the placement `name` gives an unknown user or item."""
    rows = build_default_lists(model, catalogue, placements, [name], compute).where(F.col("group").isNull())
    record = find_record(model.records, PlacementsRecord)
    return rows.select("item", "rank", "score", *(["market"] if record and record.markets else []))


def select_item_columns(catalogue: DataFrame, tables: Mapping[str, DataFrame]) -> DataFrame:
    """Return the catalogue that a `Recommender` takes, with the `item_statistics` among `tables`, if any."""
    if "item_statistics" in tables:
        catalogue = catalogue.join(tables["item_statistics"], "item", "left")
    columns = [name for name in ITEM_INDEX_COLUMNS if name in catalogue.columns]
    return inherit_source(catalogue.select(*columns), catalogue)


def collect_item_index(catalogue: DataFrame, tables: Mapping[str, DataFrame]) -> ItemIndex:
    """Return the index of `select_item_columns(catalogue, tables)`, on the driver."""
    return ItemIndex.from_catalogue(select_item_columns(catalogue, tables).toArrow())


def select_top_by_dot_product(
    left: DataFrame, right: DataFrame, vector_size: int, n: int, size: SizeEstimate, compute: Compute
) -> DataFrame:
    """Return (user, best) for two tables of (id, factors): each left id with its top `n` structs of (item, score)."""
    catalogue = right.select(
        F.col("id").alias("item"),
        F.lit(0).alias("users"),
        F.lit(True).alias("eligible"),
        F.lit(None).cast("string").alias("group"),
    )
    model_tables = {"catalogue": catalogue, "item_factors": right.toDF("id", "factors")}
    settings = Lists.model_construct(n=n)  # MLlib's n has no upper limit
    block_count = _choose_block_count(left, len(left.columns), size, vector_size, compute)
    lists = _build_list_type(get_column_type(catalogue, "item"), [settings])
    schemas = {"recommendations": build_struct_type(user=left.schema[0].dataType, best=lists)}
    recommender = _create_block_recommender(FittedModel(), resolve_placements(settings), [MAIN_PLACEMENT], compute)
    block_tables = {"user_factors": left.toDF("id", "factors")}
    result = run_blocks(recommender.recommend_for_users, model_tables, block_tables, block_count, schemas, compute)
    return result.tables["recommendations"]


def similar(
    vectors: DataFrame, k: int = 10, *, among: DataFrame | None = None, compute: Compute | None = None
) -> DataFrame:
    """Return the nearest vectors by cosine similarity.

    Args:
        vectors: User or item factors, as (id, factors).
        k: The maximum number of neighbours of each vector.
        among: The possible neighbours. By default, `vectors`.
        compute: The number of blocks and the memory budget.

    Returns:
        Rows of (id, neighbour, rank, similarity), for positive similarities only.
    """
    count, vector_size = vectors.select(F.count("*"), F.max(F.size("factors"))).collect()[0]
    left, right = _normalise_vectors(vectors), _normalise_vectors(vectors if among is None else among)
    size = SizeEstimate(0, count, count)
    lists = select_top_by_dot_product(left, right, vector_size or 1, k + 1, size, compute or Compute())
    neighbours = F.filter("best", lambda entry: (entry["item"] != F.col("user")) & (entry["score"] > 0))
    rows = lists.select("user", F.posexplode(F.slice(neighbours, 1, k)))
    similarity = F.least("col.score", F.lit(1).cast("float"))
    return rows.select("user", "col.item", F.col("pos") + 1, similarity).toDF("id", "neighbour", "rank", "similarity")


def _create_block_recommender(
    model: FittedModel, placements: Placements, names: Sequence[str], compute: Compute
) -> BlockRecommender:
    records = {name: record for name, record in model.records.items() if not isinstance(record, TrainingRecord)}
    return BlockRecommender(placements, list(names), records, get_max_model_bytes(compute))


def _select_model_tables(model: FittedModel, catalogue: DataFrame, placements: Placements) -> dict[str, DataFrame]:
    record = find_record(model.records, FactorRecord)
    is_explainable = not record or (record.objective.kind == "implicit" and not record.nonnegative)
    tables = {"catalogue": select_item_columns(catalogue, model.tables)}
    for placement in placements.values():
        key, settings = placement.config_key, placement.settings
        if settings.explain and settings.blend < 1 and not is_explainable:
            raise InputError(f"{key}.explain = {settings.explain} needs implicit ALS without model.nonnegative.")
        if settings.max_item_age_days and "age_days" not in tables["catalogue"].columns:
            raise InputError(f"{key}.max_item_age_days needs item ages, which only a run or `fit_models` computes.")
        if placement.kind == "trending" and CONTROL_CATALOGUE in model.tables:
            tables[CONTROL_CATALOGUE] = select_item_columns(model.tables[CONTROL_CATALOGUE], model.tables)
        names = get_placement_tables(placement, model.records).values()
        tables |= {name: model.tables[name] for name in names if name in model.tables}
    if "neighbours" in tables:
        neighbours = tables["neighbours"]
        if "market" in neighbours.columns:
            neighbours = neighbours.dropDuplicates(["item", "neighbour"])
        lists = F.collect_list("neighbour").alias("neighbours"), F.collect_list("similarity").alias("similarities")
        tables["neighbours"] = neighbours.groupBy("item").agg(*lists)
    return tables


def _select_histories(model: FittedModel, interactions: DataFrame, placements: Placements) -> dict[str, DataFrame]:
    """Return each table of interactions with only the columns that its placements read."""
    columns_by_table: dict[str, list[str]] = {"interactions": []}
    for placement in placements.values():
        if placement.kind != "trending":
            columns = get_interaction_columns(placement.settings, select_placement_strategy(placement, model.records))
            columns_by_table.setdefault(get_history_name(placement), []).extend(columns)
    histories = {}
    for name, columns in columns_by_table.items():
        table = interactions if name == "interactions" else model.tables[name]
        time_columns = [column for column in dict.fromkeys(columns) if column != "value" and column in table.columns]
        pairs = select_pairs(table, "hidden", *time_columns)
        history = pairs.where(F.col("user").isNotNull()).drop(*([] if "value" in columns else ["value"]))
        histories[name] = inherit_source(history, pairs, non_null_column="user")
    return histories


def _choose_block_count(
    frame: DataFrame, column_count: int, size: SizeEstimate, vector_size: int, compute: Compute
) -> int:
    work = max(size.pair_count, size.user_count * size.item_count // 1000)
    if work <= MAX_SINGLE_BLOCK_PAIRS and not compute.blocks:
        return 1
    total_bytes = BYTES_PER_PAIR_COLUMN * column_count * size.pair_count + 8 * vector_size * size.user_count
    return choose_num_blocks(lambda block_count: total_bytes / block_count, count_cores(frame.sparkSession), compute)


def _build_list_type(item_type: T.DataType, all_settings: Sequence[Lists]) -> T.ArrayType:
    """Return the type that holds the lists of any of `all_settings`. A field that a list lacks becomes null."""
    entry = build_struct_type(item=item_type, score=T.FloatType(), source=T.ByteType())
    if any(settings.explain for settings in all_settings):
        entry.add("because", T.ArrayType(build_struct_type(item=item_type, contribution=T.FloatType())))
    if any(settings.explore for settings in all_settings):
        entry.add("probability", T.FloatType())
    return T.ArrayType(entry)


def _normalise_vectors(vectors: DataFrame) -> DataFrame:
    norm = F.sqrt(compute_dot_product(F.col("factors"), F.col("factors")))
    unit_vector = F.transform("factors", lambda value: (value / F.col("norm")).cast("float"))
    return vectors.withColumn("norm", norm).where("norm > 0").select("id", unit_vector.alias("factors"))
