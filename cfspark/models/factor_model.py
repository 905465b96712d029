"""A trained factor model, and its scores for given pairs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.data.columns import compute_dot_product
from cfspark.factorisation.fitting import TrainingSummary
from cfspark.models.temporal import TemporalBiases
from cfspark.schemas.models import TemporalRecord


@dataclass(frozen=True)
class Factors:
    """A trained factor model. A score is the dot product of a user vector and an item vector.

    Attributes:
        users: The columns (id, factors).
        items: The columns (id, factors).
        fit: The hyperparameters, statistics and losses of the training run.
        user_attributes: (id, factors) with the mean user vector of each user attribute, if the users have links.
        temporal_biases: What `predict` adds to a rating for its time, if anything.
        temporal_record: Whether and why the model has them, if its ratings have times.
    """

    users: DataFrame
    items: DataFrame
    fit: TrainingSummary
    user_attributes: DataFrame | None = None
    temporal_biases: TemporalBiases | None = None
    temporal_record: TemporalRecord | None = None
    cleanups: tuple[Callable[[], object], ...] = field(default=(), repr=False)

    def unpersist(self) -> None:
        """Free the cached factors. Reading `users` or `items` afterwards repeats the training."""
        for cleanup in self.cleanups:
            cleanup()


def add_static_scores(model: Factors, pairs: DataFrame) -> DataFrame:
    """Return `pairs` with `_score`. For an unknown id, a rating is the mean plus any known bias, and a score is 0."""
    params = model.fit.params
    rows = pairs.join(model.users.toDF("user", "_user_factors"), "user", "left")
    rows = rows.join(model.items.toDF("item", "_item_factors"), "item", "left")
    user_vector, item_vector = F.col("_user_factors"), F.col("_item_factors")
    fallback = F.lit(model.fit.stats.mean if params.objective.kind == "ratings" else 0.0)
    if params.biased:
        user_bias = F.coalesce(user_vector[params.rank], F.lit(0.0))
        fallback = F.coalesce(item_vector[params.rank + 1], fallback) + user_bias
    score = F.coalesce(compute_dot_product(user_vector, item_vector), fallback)
    return rows.withColumn("_score", score).drop("_user_factors", "_item_factors")
