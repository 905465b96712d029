"""Matrix factorisation and fold-in of DataFrames."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Compute, Evaluation, Model
from cfspark.config.run_date import END_OF_TIME
from cfspark.data.columns import VECTOR_TYPE, get_column_type, select_pairs, swap_user_and_item
from cfspark.data.side_information import SideInformation, build_links, has_attributes
from cfspark.data.splits import split_events
from cfspark.engine.base import MessageType
from cfspark.engine.frames import get_arrow_schema, inherit_source
from cfspark.engine.partitioning import partition_pairs
from cfspark.engine.rdd import count_cores
from cfspark.errors import InputError
from cfspark.factorisation.als import AlsTrainer, FactorBlocks
from cfspark.factorisation.defaults import has_biases
from cfspark.factorisation.fitting import ProgressCallback, TrainingSummary, fit_factors
from cfspark.models.block_fitting import BlockFit, FitInputs, choose_training_blocks
from cfspark.models.factor_model import Factors, add_static_scores
from cfspark.models.item_attributes import cold_item_factors, prepare_attribute_rows
from cfspark.models.temporal import convert_to_day, fit_temporal_biases
from cfspark.schemas.models import TemporalRecord

TEMPORAL_VALIDATION = Evaluation(split="time", test_share=0.1)
MIN_GAIN_Z_SCORE = 2


def factorise(
    interactions: DataFrame,
    settings: Model | None = None,
    *,
    ratings: bool = False,
    start: DataFrame | None = None,
    compute: Compute | None = None,
    progress: ProgressCallback | None = None,
    items: DataFrame | None = None,
    users: DataFrame | None = None,
    friends: DataFrame | None = None,
) -> Factors:
    """Train a factor model; by default implicit ALS (Hu, Koren and Volinsky, 2008) with confidence 1 + alpha * value.

    Items and users that only `items`, `users` or `friends` name also get a vector.

    Args:
        interactions: The columns `user`, `item` and optionally `value`, with one row per pair. Ratings may have a
            `time`, for `settings.temporal_biases`.
        settings: The method and its hyperparameters. Unset values are derived from the data.
        ratings: Whether the values are explicit ratings.
        start: The item (id, factors) of an earlier model, for a warm start. They determine the rank.
        compute: The number of blocks and the memory budget of a task.
        progress: Called with the number and the loss of each iteration.
        items: One row of (item, attributes) for each item, where `attributes` is an array of strings.
        users: Rows of (user, attributes).
        friends: Rows of (user, friend).
    Returns: The factors, which stay cached until `Factors.unpersist`.
    Raises: InputError, if `interactions` is empty or invalid, the method does not support its values, or the rank of
        `start` differs from `settings.rank`.
    """
    settings, compute = _adopt_rank(settings or Model(), ratings, start), compute or Compute()
    pairs = select_pairs(interactions)
    frames = _select_inputs(pairs, SideInformation(items, users, friends), start)
    rows, size = partition_pairs(pairs, compute, _bind_block_choice(pairs, settings, compute))
    try:
        attribute_scale = None
        if items is not None and has_attributes(items) and settings.method == "als" and not ratings:
            attributes, weight, attribute_scale = prepare_attribute_rows(pairs, size, items, settings)
            settings = settings.copy_with(item_attribute_weight=weight)
            if weight:
                frames[MessageType.ATTRIBUTES] = attributes
        block_fit = BlockFit(
            partial(_fit_factors, settings, ratings), get_arrow_schema(pairs), ratings, attribute_scale
        )
        model = block_fit.fit_pairs(rows, frames, progress)
    finally:
        rows.unpersist()
    if items is not None and has_attributes(items) and MessageType.ATTRIBUTES not in frames:
        model = replace(model, items=model.items.union(cold_item_factors(model, items)))
    if ratings and "time" in interactions.columns and settings.method != "mean":
        return _add_temporal_biases(model, select_pairs(interactions, "time"), settings, compute)
    return model


def fold_in_users(
    model: Factors,
    interactions: DataFrame,
    compute: Compute | None = None,
    *,
    users: DataFrame | None = None,
    friends: DataFrame | None = None,
) -> DataFrame:
    """Compute user factors by one exact solve against the fixed factors of `model`.

    Args:
        model: The trained model.
        interactions: The complete history of each user, as for `factorise`. Unknown items are ignored.
        compute: The number of blocks and the memory budget of a task.
        users: As for `factorise`, with the trained users too. They apply if `model` was trained with any.
        friends: Likewise.
    Returns: (id, factors) for each user with a known item.
    Raises: InputError, if `model` was trained by SGD, or `interactions` is invalid or has no known item.
    """
    params, compute = model.fit.params, compute or Compute()
    if params.settings.method == "sgd":
        raise InputError(
            "Fold-in does not support model.method = 'sgd': SGD factors solve no normal equations. Use 'als'."
        )
    pairs = select_pairs(select_pairs(interactions).join(model.items.select(F.col("id").alias("item")), "item", "semi"))
    frames = _select_inputs(pairs, SideInformation(None, users, friends), model.items)
    if MessageType.LINKS in frames:
        frames[MessageType.USERS] = _select_vectors(model.users, pairs, "user")
    rows, _ = partition_pairs(pairs, compute, _bind_block_choice(pairs, params.settings, compute))
    block_fit = BlockFit(partial(_solve_users, model.fit), get_arrow_schema(pairs), params.objective.kind == "ratings")
    try:
        return block_fit.fit_pairs(rows, frames).users
    finally:
        rows.unpersist()


def fold_in_items(model: Factors, interactions: DataFrame, compute: Compute | None = None) -> DataFrame:
    """Compute item factors by one exact solve against the fixed user factors of `model`.

    The arguments, the result and the errors are those of `fold_in_users`, with users and items exchanged.
    """
    summary, params = model.fit, model.fit.params

    def convert_to_item_layout(factors: DataFrame) -> DataFrame:
        """Replace the bias columns (b, 1) of a user with (1, μ + b)."""
        if not params.biased:
            return factors
        vector = F.col("factors")
        bias_columns = F.array(F.lit(1.0), vector[params.rank] + params.objective.mean).cast(VECTOR_TYPE)
        return factors.select("id", F.concat(F.slice(vector, 1, params.rank), bias_columns).alias("factors"))

    stats = replace(summary.stats, user_count=summary.stats.item_count, item_count=summary.stats.user_count)
    transposed_summary = replace(summary, stats=stats, item_gram=summary.user_gram)
    transposed_model = Factors(model.items, convert_to_item_layout(model.users), transposed_summary)
    return convert_to_item_layout(fold_in_users(transposed_model, swap_user_and_item(interactions), compute))


def validate_temporal_biases(ratings: DataFrame, settings: Model, compute: Compute) -> TemporalRecord:
    """Return whether temporal biases, added to static ones, predict the latest `ratings` significantly better.

    Args:
        ratings: The columns (user, item, value, time), with at least two distinct times.
        settings: Supplies `bias_reg`.
        compute: The number of blocks and the memory budget of a task.
    """
    (split,) = split_events(ratings, TEMPORAL_VALIDATION, END_OF_TIME)
    if split.train.dropna(subset="time").isEmpty():
        return TemporalRecord(is_used=False)
    with ExitStack() as cleanup:
        static_settings = Model(method="biases", bias_reg=settings.bias_reg)
        model = factorise(split.train.drop("time"), static_settings, ratings=True, compute=compute)
        cleanup.callback(model.unpersist)
        biases = fit_temporal_biases(_compute_residuals(model, split.train))
        cleanup.callback(biases.unpersist)
        rows = biases.add_bias(_compute_residuals(model, split.test), F.col("day"))
        static_error, temporal_error = F.expr("pow(residual, 2)"), F.expr("pow(residual - _temporal_bias, 2)")
        standard_error = F.try_divide(F.stddev_pop(static_error - temporal_error), F.sqrt(F.count("*")))
        without, with_biases, error = rows.select(F.avg(static_error), F.avg(temporal_error), standard_error).collect()[
            0
        ]
    if error is None:
        return TemporalRecord(is_used=False)
    is_used = without - with_biases > MIN_GAIN_Z_SCORE * error
    return TemporalRecord(is_used=is_used, rmse={"with": with_biases**0.5, "without": without**0.5})


def _add_temporal_biases(model: Factors, ratings: DataFrame, settings: Model, compute: Compute) -> Factors:
    if settings.temporal_biases is False:
        return model
    ratings = ratings.withColumn("time", F.col("time").try_cast("timestamp"))
    if not ratings.select(F.min("time") < F.max("time")).collect()[0][0]:
        return model
    record = TemporalRecord(is_used=True)
    if settings.temporal_biases is None:
        record = validate_temporal_biases(ratings, settings, compute)
    if not record.is_used:
        return replace(model, temporal_record=record)
    biases = fit_temporal_biases(_compute_residuals(model, ratings))
    record = biases.record.copy_with(rmse=record.rmse)
    return replace(model, temporal_biases=biases, temporal_record=record, cleanups=(*model.cleanups, biases.unpersist))


def _compute_residuals(model: Factors, ratings: DataFrame) -> DataFrame:
    day, residual = convert_to_day(F.col("time")), F.col("value") - F.col("_score")
    return add_static_scores(model, ratings).select("user", "item", day.alias("day"), residual.alias("residual"))


def _adopt_rank(settings: Model, ratings: bool, start: DataFrame | None) -> Model:
    """Return `settings` with the rank of the factors in `start`, if there are any."""
    if start is None or not (size_rows := start.select(F.size("factors")).limit(1).collect()):
        return settings
    vector_size = size_rows[0][0]
    rank = vector_size - 2 if has_biases(settings, ratings) else vector_size
    if rank and settings.rank not in (None, rank):
        raise InputError(f"The factors in `start` have rank {rank}, but model.rank is {settings.rank}.")
    return settings.copy_with(rank=rank or None)


def _bind_block_choice(pairs: DataFrame, settings: Model, compute: Compute) -> partial[int]:
    return partial(choose_training_blocks, settings, compute, count_cores(pairs.sparkSession))


def _select_inputs(
    pairs: DataFrame, side: SideInformation, item_factors: DataFrame | None
) -> dict[MessageType, DataFrame]:
    frames = {}
    if item_factors is not None:
        frames[MessageType.ITEMS] = _select_vectors(item_factors, pairs, "item")
    if (links := build_links(side, get_column_type(pairs, "user"))) is not None:
        frames[MessageType.LINKS] = links
    return frames


def _select_vectors(factors: DataFrame, pairs: DataFrame, id_column: str) -> DataFrame:
    ids = F.col("id").try_cast(get_column_type(pairs, id_column))
    vectors = factors.select(ids.alias("id"), F.col("factors").cast(VECTOR_TYPE)).dropna()
    has_id_type = get_column_type(factors, "id") == get_column_type(pairs, id_column)
    return inherit_source(vectors, factors, non_null_column="factors") if has_id_type else vectors


def _fit_factors(
    settings: Model, ratings: bool, inputs: FitInputs, progress: ProgressCallback | None
) -> tuple[FactorBlocks, TrainingSummary]:
    return fit_factors(settings, ratings, inputs.blocks, inputs.item_factors, progress, inputs.links)


def _solve_users(
    summary: TrainingSummary, inputs: FitInputs, _: ProgressCallback | None
) -> tuple[FactorBlocks, TrainingSummary]:
    blocks = replace(inputs.blocks, stats=summary.stats)
    trainer = AlsTrainer(blocks, summary.params, inputs.item_factors, summary.item_gram, inputs.links)
    try:
        if inputs.user_factors:
            trainer.set_priors(inputs.user_factors)
        return trainer.export_factors(), summary
    finally:
        trainer.unpersist()
