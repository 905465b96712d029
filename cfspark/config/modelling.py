"""Settings of the models, the lists and their evaluation."""

from datetime import date
from typing import Annotated, Any, Literal

from pydantic import Field

from cfspark.config.base import (
    MAX_EXPLORATION_SLOTS,
    MAX_LIST_LENGTH,
    MAX_RANK,
    ConfigSection,
    Count,
    Fraction,
    NonNegative,
    Positive,
)


class Events(ConfigSection):
    """How events become one strength r for each user and item."""

    kind: Literal["implicit", "ratings"] = "implicit"
    """With `ratings`, the latest value counts as it is, and an absent one is unknown rather than zero."""
    weights: dict[str, float] = {}
    """Weight of each event type. Other types weigh 1, except negative feedback (dislike, skip, return, refund, remove,
    cancel, low rating), which subtracts its absolute value."""
    scaling: Literal["log", "linear", "binary"] = "log"
    """Turns the weighted sum s into r: log(1 + s), s, or 1."""
    cap: Positive | None = None
    """Upper limit on the weighted sum."""
    window_days: Count | None = None
    """Train only on this many days, up to and including the run's date."""
    half_life_days: Positive | None = None
    """r halves for each such period since the pair's latest positive event."""


class Model(ConfigSection):
    """The factorisation."""

    method: Literal["als", "nmf", "sgd", "biases", "mean"] = "als"
    """`sgd`, `biases` and `mean` are for ratings."""
    rank: int | None = Field(default=None, ge=1, le=MAX_RANK)
    """k, the length of a factor vector. By default implicit ALS derives 64, 128 or 256 from the data; ratings, `nmf`
    and `nonnegative` use 32."""
    alpha: NonNegative | None = None
    """α in c = 1 + αr. By default it is derived from the data."""
    reg: NonNegative | None = None
    """λ. By default it is derived from the data."""
    nu: float | None = Field(default=None, ge=0, le=2)
    """A row with n entries against N opposite rows is penalised by λ(n + offset N)^ν. By default 0, and 1 for
    ratings without biases."""
    offset: NonNegative = 0
    """See `nu`."""
    iterations: int | None = Field(default=None, ge=0)
    """Maximum number of iterations. By default 15, and 60 for `sgd` and `nmf`."""
    tolerance: NonNegative = 0.002
    """Stop once an iteration reduces the loss by less than this fraction of the total reduction."""
    cg_steps: Count = 3
    """Conjugate-gradient steps for each row in each iteration."""
    biases: bool = True
    """Ratings: add μ + b_u + b_i to the prediction."""
    bias_reg: NonNegative = 5
    """Ratings: the penalty on each bias, for `als` and `biases`."""
    nonnegative: bool = False
    """Keep the factors of `als` at or above zero."""
    temporal_biases: bool | None = None
    """Ratings with times: add an item bias for each period, and a drift for each user. By default they are added if
    they improve the prediction of the latest ratings."""
    item_attribute_weight: NonNegative | None = None
    """The strength of `items.attributes`, relative to an average pair. By default between 0 and 0.8, according to how
    well the attributes predict the events."""
    social_reg: NonNegative | None = None
    """The penalty on the squared distance between the vectors of two `[friends]`. By default it follows λ."""
    user_attribute_reg: NonNegative | None = None
    """The penalty on a user's squared distance from the mean vector for each of their `users.attributes`. By default
    it follows λ."""
    learning_rate: Positive = 0.02
    """SGD: the learning rate of the first epoch."""
    learning_decay: float = Field(default=0.95, gt=0, le=1)
    """SGD: multiplies the learning rate after each epoch."""
    holdout: float = Field(default=0.05, ge=0, le=0.5)
    """SGD: fraction of ratings held out to select the number of epochs; 0 runs all `iterations`."""
    warm_start: bool = True
    """Initialise training from the previous release's item factors."""
    seed: int = 0
    """Random seed of the initial factors."""


class Neighbours(ConfigSection):
    """Item-item similarity."""

    k: int = Field(default=100, ge=1, le=MAX_LIST_LENGTH)
    """Neighbours kept for each item."""
    centre: Literal["all", "user", "item", "none"] | None = None
    """The mean to subtract. Events default to `all`, ratings to `user`."""
    norms: Literal["full", "shared"] | None = None
    """Norms over whole vectors, or shared users only. Events default to `full`, ratings to `shared`."""
    shrinkage: NonNegative = 10
    """Similarity is multiplied by support / (support + shrinkage)."""
    min_support: Count = 2
    """Minimum number of shared users."""


class Knn(ConfigSection):
    """Rating prediction from neighbours."""

    between: Literal["items", "users"] = "items"
    """Average the user's ratings of similar items, or similar users' ratings of the item."""
    similarity: Literal["pearson", "cosine"] = "pearson"
    """Over shared ratings, with or without each side's mean removed."""
    k: int = Field(default=40, ge=1, le=MAX_LIST_LENGTH)
    """Ratings averaged for one prediction."""
    candidates: int = Field(default=1000, ge=1, le=MAX_LIST_LENGTH)
    """Neighbours kept, from which those k are selected."""
    offsets: bool = True
    """Average deviations from means rather than ratings."""
    shrinkage: NonNegative = 100
    """As for `neighbours`."""
    min_support: Count = 2
    """As for `neighbours`."""


class Lists(ConfigSection):
    """The top-N lists."""

    n: int = Field(default=10, ge=1, le=MAX_LIST_LENGTH)
    """Length of each list."""
    ranking: Literal["auto", "factors"] = "auto"
    """`auto` fits a time-aware ranker where events have times, and uses whichever of ranker, factors and trending
    validates best. `factors` ranks by the factors alone."""
    ranker_refit_days: int = Field(default=7, ge=0)
    """Reuse the previous release's ranker until the events have advanced by this many days."""
    ranker_max_events: int = Field(default=3_000_000, ge=1000)
    """Fit the ranker on a sample of users with at most about this many events. The driver holds the sample."""
    blend: Fraction = 0
    """Above 0, rank by a mix of factors and neighbours instead of `ranking`; 1 uses neighbours alone."""
    exclude: dict[str, Literal["all", "none"] | Count] = {}
    """By event type, which of a user's items to exclude from their list: `all`, `none`, or those with an event in
    this many days. `*` matches all other types, and defaults to `all`."""
    blocked: tuple[str, ...] = ()
    """Ids of items never to recommend, in any placement."""
    blocked_groups: tuple[str, ...] = ()
    """Groups whose items are never recommended, in any placement."""
    groups: tuple[str, ...] = ()
    """Recommend only items that belong to one of these groups."""
    max_item_age_days: Count | None = None
    """Recommend only items whose `items.released` date, or else first event, is at most this many days old."""
    distinct_from: tuple[str, ...] = ()
    """Names of placements whose items for the same user are left out."""
    explore: int = Field(default=0, ge=0, le=MAX_EXPLORATION_SLOTS)
    """Number of slots at the end of each list that are drawn at random from new and rarely recommended items."""
    popularity_discount: Fraction = 0
    """Scores are divided by the item's number of users to this power."""
    max_per_group: Count | None = None
    """Maximum number of items of one group in a list. An item counts towards each of its groups."""
    explain: int = Field(default=0, ge=0, le=MAX_LIST_LENGTH)
    """Maximum number of contributing items stored with each recommendation."""

    @property
    def is_time_aware(self) -> bool:
        """Whether lists are ranked by time, provided that the events have enough times."""
        return self.ranking == "auto" and not self.blend

    @property
    def allows_repeats(self) -> bool:
        """Whether `exclude` lets any item of a user's history appear in their list."""
        return any(rule != "all" for rule in self.exclude.values())

    @property
    def uses_item_statistics(self) -> bool:
        """Whether a rule needs the items' ages or exposure."""
        return bool(self.max_item_age_days or self.explore)


class Evaluation(ConfigSection):
    """How quality is measured."""

    split: Literal["time", "random", "last", "folds"] | None = None
    """`time` when events have times, else `random`."""
    cutoff: date | None = None
    """`time`: the first day of the test period."""
    test_days: Count | None = None
    """`time`: length of the test period. By default it holds the last `test_share` of events."""
    test_share: float = Field(default=0.2, gt=0, lt=0.5)
    """`random` and `time`: fraction held out."""
    last: Count = 1
    """`last`: items held out for each user."""
    folds: int = Field(default=5, ge=2, le=20)
    """`folds`: number of folds."""
    k: int = Field(default=10, ge=1, le=MAX_LIST_LENGTH)
    """Metrics are computed on the top k of each list."""
    users: Count = 20_000
    """Score a fixed sample of at most this many users."""
    seed: int = 0
    """Random seed of the split and the user sample."""


class Sweep(ConfigSection):
    """Hyperparameter search."""

    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Values to try by dotted key, such as `"model.rank" = [32, 64]`. By default λ and k around their derived
    values, and the half-life where events have times."""
    trials: Count | None = None
    """Run this many Optuna trials between each key's minimum and maximum, instead of the whole grid."""
    metric: Literal["ndcg", "recall", "precision", "map", "mrr", "hit_rate"] = "ndcg"
    """The metric to maximise. Ratings minimise RMSE."""


class Compute(ConfigSection):
    """How work is partitioned. Results depend on it by rounding only."""

    blocks: int | None = Field(default=None, ge=1, le=10_000)
    """Number of user blocks and of item blocks. By default they follow the data, the cores and `memory_mb`."""
    memory_mb: Positive = 1024
    """Memory budget of one Python worker, beyond about 300 MB of libraries."""
