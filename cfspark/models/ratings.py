"""Predictions for (user, item) pairs. A predicted rating is clipped to the range of the training ratings."""

from datetime import datetime

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from cfspark.config import Compute, Knn, Neighbours
from cfspark.data.columns import select_pairs, swap_user_and_item, validate_id_columns
from cfspark.models.factor_model import Factors, add_static_scores
from cfspark.models.neighbours import item_neighbours
from cfspark.models.temporal import convert_to_day


def predict(model: Factors, pairs: DataFrame, time: datetime | None = None) -> DataFrame:
    """Predict the rating or the score of each pair from factors.

    Args:
        model: The trained model.
        pairs: The columns `user` and `item`, optionally `time`, and any others.
        time: The time of the pairs that have none. By default, that of the latest training rating. Times matter only
            to a model with temporal biases.
    Returns: `pairs` with a `prediction` column. For an unknown id, a rating is the mean plus any known bias, and a
        score is 0. A factor that contains NaN gives NaN.
    Raises: InputError, if the id columns of `pairs` are invalid.
    """
    validate_id_columns(pairs, "pairs")
    rows, prediction = add_static_scores(model, pairs), F.col("_score")
    if model.temporal_biases:
        day = convert_to_day(F.lit(time))
        if "time" in pairs.columns:
            day = F.coalesce(convert_to_day(F.col("time")), day)
        rows = model.temporal_biases.add_bias(rows, day)
        prediction += F.col("_temporal_bias")
    if model.fit.params.objective.kind == "ratings":
        prediction = _clip_rating(prediction, model.fit.stats.min_value, model.fit.stats.max_value)
    return rows.select(*pairs.columns, prediction.cast("float").alias("prediction"))


def predict_by_neighbours(
    ratings: DataFrame, pairs: DataFrame, settings: Knn | None = None, compute: Compute | None = None
) -> DataFrame:
    """Predict the rating of each pair as the similarity-weighted mean of the k nearest ratings.

    Between items, those are the user's ratings of the most similar items. Between users, they are the item's ratings
    by the most similar users.

    Args:
        ratings: The training ratings, with the columns `user`, `item` and `value`.
        pairs: The columns `user` and `item`, and any others.
        settings: The similarity measure and k.
        compute: The number of blocks and the memory budget of a task.
    Returns: `pairs` with a `prediction` column. Without neighbours, it is the item's, the user's or the global mean.
    Raises: InputError, if `ratings` is empty or invalid, or the id columns of `pairs` are invalid.
    """
    settings = settings or Knn()
    validate_id_columns(pairs, "pairs")
    if settings.between == "users":
        predictions = predict_by_neighbours(
            swap_user_and_item(ratings), swap_user_and_item(pairs), settings.copy_with(between="items"), compute
        )
        return swap_user_and_item(predictions)
    ratings = select_pairs(ratings)
    neighbour_settings = Neighbours(
        k=settings.candidates,
        centre="item" if settings.similarity == "pearson" else "none",
        norms="shared",
        shrinkage=settings.shrinkage,
        min_support=settings.min_support,
    )
    neighbours = item_neighbours(ratings, neighbour_settings, compute=compute)
    item_means = ratings.groupBy("item").agg(F.avg("value").alias("_item_mean"))
    user_means = ratings.groupBy("user").agg(F.avg("value").alias("_user_mean"))
    offset = F.col("_item_mean") if settings.offsets else F.lit(0.0)
    deviations = ratings.join(item_means, "item").select(
        "user", F.col("item").alias("neighbour"), (F.col("value") - offset).alias("value")
    )
    weighted_mean = F.sum(F.col("similarity") * F.col("value")) / F.sum("similarity")
    estimates = (
        pairs.select("user", "item")
        .distinct()
        .join(deviations, "user")
        .join(neighbours, ["item", "neighbour"])
        .withColumn("position", F.row_number().over(Window.partitionBy("user", "item").orderBy("rank")))
        .where(F.col("position") <= settings.k)
        .groupBy("user", "item")
        .agg(weighted_mean.alias("_estimate"))
    )
    mean, min_value, max_value = ratings.select(F.avg("value"), F.min("value"), F.max("value")).collect()[0]
    fallbacks = ("_item_mean", "_user_mean") if settings.offsets else ("_user_mean", "_item_mean")
    prediction = _clip_rating(F.coalesce(F.col("_estimate") + offset, *fallbacks, F.lit(mean)), min_value, max_value)
    rows = pairs.join(estimates, ["user", "item"], "left")
    rows = rows.join(item_means, "item", "left").join(user_means, "user", "left")
    return rows.select(*pairs.columns, prediction.cast("float").alias("prediction"))


def _clip_rating(rating: Column, min_value: float, max_value: float) -> Column:
    # Spark orders NaN above every number, so `least` alone would replace it with `max_value`.
    clipped_rating = F.least(F.greatest(rating, F.lit(min_value)), F.lit(max_value))
    return F.when(F.isnan(rating), float("nan")).otherwise(clipped_rating)
