"""Resolves the hyperparameters that the settings leave unset, from the statistics of the matrix."""

from dataclasses import dataclass, replace

import numpy as np

from cfspark.config import Model
from cfspark.errors import InputError
from cfspark.factorisation.blocks import MatrixBlocks, MatrixStats
from cfspark.factorisation.links import LinkStats, LinkWeights
from cfspark.kernels.objective import Objective
from cfspark.schemas.models import SIDE_COEFFICIENTS

# Both coefficients were fitted to the data sets in docs/accuracy.md.
WEIGHT_COEFFICIENT, REG_COEFFICIENT = 3, 0.55
# Below this noise level the signal is no stronger than the noise, and full regularisation would remove both.
SPARSE_NOISE_LEVEL = 11
MAX_PAIRS_FOR_RANK_256 = 2_000_000
# The total weight of a typical user's friends, or of their attributes, as a fraction of the user's L2 coefficient.
SOCIAL_FRACTION, USER_ATTRIBUTE_FRACTION = 0.3, 0.1
MIN_LINK_WEIGHT = 1e-9  # With a coefficient of 0, the links still give users without events a vector.


@dataclass(frozen=True)
class Hyperparameters:
    """Model settings with every default resolved.

    A factor has `rank` latent columns. If `biased`, two more follow: (b, 1) for a user and (1, μ + b) for an item.
    """

    settings: Model
    objective: Objective
    rank: int
    biased: bool

    @property
    def vector_size(self) -> int:
        """The length of a stored factor."""
        return self.rank + 2 if self.biased else self.rank

    @property
    def nonnegative(self) -> bool:
        """Whether the factors are constrained to be non-negative."""
        return not self.biased and (self.settings.nonnegative or self.settings.method == "nmf")

    @property
    def iterations(self) -> int:
        """The maximum number of iterations or epochs."""
        if self.settings.iterations is not None:
            return self.settings.iterations
        return 60 if self.settings.method in ("sgd", "nmf") else 15

    @property
    def resolved_values(self) -> dict[str, float]:
        """The effective value of each config key whose default depends on the data or the method."""
        side_values = {f"model.{name}": getattr(self.objective, name) for name in SIDE_COEFFICIENTS}
        return {key: value for key, value in side_values.items() if value} | {
            "model.alpha": self.objective.alpha,
            "model.reg": self.objective.reg,
            "model.nu": self.objective.nu,
            "model.rank": self.rank,
            "model.iterations": self.iterations,
        }

    def get_link_weights(self, width: int) -> LinkWeights:
        """Return the penalty of the links between user vectors of length `width`."""
        return LinkWeights(self.objective.social_reg, self.objective.user_attribute_reg, width)

    def compute_zero_loss(self, blocks: MatrixBlocks) -> float:
        """Return the loss of all-zero factors on the matrix `blocks`."""
        stats, (attribute_count, attribute_sum) = blocks.stats, blocks.attribute_totals
        if self.objective.kind == "implicit":
            return stats.positive_count + attribute_count + self.objective.alpha * (stats.positive_sum + attribute_sum)
        mean = self.objective.mean
        return stats.pair_count * (stats.mean_square - 2 * mean * stats.mean + mean**2)


def resolve_hyperparameters(
    settings: Model, ratings: bool, stats: MatrixStats, link_stats: LinkStats | None = None
) -> Hyperparameters:
    """Resolve the unset values of `settings`.

    Args:
        settings: The model settings; explicit values are kept.
        ratings: Whether the values are explicit ratings.
        stats: The statistics of the training matrix.
        link_stats: Those of the users' friends and attributes, if there are any.
    Raises: InputError, if `settings.method` does not support these values.
    """
    rank, biased = _choose_rank(settings, ratings, stats), has_biases(settings, ratings)
    # Without biases the factors also represent the mean, which a constant penalty would remove from short rows.
    default_nu = 1.0 if ratings and not biased else 0.0
    nu = default_nu if settings.nu is None else settings.nu
    objective = Objective("counts", reg=0, nu=nu, offset=settings.offset)
    if ratings:
        objective = replace(objective, kind="ratings", mean=stats.mean if biased else 0.0, bias_reg=settings.bias_reg)
        objective = replace(objective, reg=_choose_rating_reg(objective, settings.method, stats))
    elif settings.method == "als":
        alpha, row_reg = _choose_alpha_and_row_reg(settings.alpha, stats)
        objective = replace(objective, kind="implicit", alpha=alpha, reg=_convert_row_reg(row_reg, objective, stats))
    elif settings.method != "nmf":
        raise InputError(f"model.method = {settings.method!r} requires ratings, but the values are implicit feedback.")
    elif stats.min_value < 0:
        raise InputError(f"model.method = 'nmf' requires non-negative values, but the minimum is {stats.min_value:g}.")
    if settings.reg is not None:
        objective = replace(objective, reg=settings.reg)
    if link_stats:
        objective = _add_link_coefficients(objective, settings, stats, link_stats)
    return Hyperparameters(settings.copy_with(rank=rank) if rank else settings, objective, rank, biased)


def has_biases(settings: Model, ratings: bool) -> bool:
    """Return whether the factors of a model with `settings` have the two bias columns."""
    allows_negative_factors = not settings.nonnegative and settings.method != "nmf"
    return ratings and (settings.method in ("biases", "mean") or (settings.biases and allows_negative_factors))


def get_max_rank(settings: Model, pair_count: int) -> int:
    """Return an upper bound on the resolved rank, for use before the item statistics are known."""
    return settings.rank or (256 if pair_count <= MAX_PAIRS_FOR_RANK_256 else 128)


def _add_link_coefficients(objective: Objective, settings: Model, stats: MatrixStats, links: LinkStats) -> Objective:
    entry_count = np.array(stats.pair_count / stats.user_count)
    row_reg = objective.reg * float(objective.compute_reg_scale(entry_count, stats.item_count))

    def choose_coefficient(setting: float | None, fraction: float, link_count: float) -> float:
        if not link_count:
            return 0
        return max(fraction * row_reg / link_count if setting is None else setting, MIN_LINK_WEIGHT)

    return replace(
        objective,
        social_reg=choose_coefficient(settings.social_reg, SOCIAL_FRACTION, links.mean_friend_count),
        user_attribute_reg=choose_coefficient(
            settings.user_attribute_reg, USER_ATTRIBUTE_FRACTION, links.mean_attribute_count
        ),
    )


def _choose_rank(settings: Model, ratings: bool, stats: MatrixStats) -> int:
    """With a suitable λ a higher rank does not overfit, so the default depends on item diversity and on cost."""
    if settings.method in ("biases", "mean"):
        return 0
    if settings.rank or ratings or settings.method == "nmf" or settings.nonnegative:
        return settings.rank or 32
    if stats.effective_item_count > 5000:
        return get_max_rank(settings, stats.pair_count)
    return 128 if stats.effective_item_count > 500 else 64


def _choose_alpha_and_row_reg(alpha: float | None, stats: MatrixStats) -> tuple[float, float]:
    """Return α and the L2 coefficient of a typical row, for implicit feedback.

    Short histories in a large catalogue need a higher weight per entry. The L2 coefficient follows the noise of the
    matrix, whose singular values are about sqrt(entries per user) + sqrt(entries per item).
    """
    mean_strength = stats.positive_sum / stats.positive_count if stats.positive_count else 1
    entries_per_user = stats.pair_count / stats.user_count
    entries_per_item = stats.pair_count / stats.effective_item_count
    if alpha is None:
        weight = WEIGHT_COEFFICIENT * stats.effective_item_count**0.5 / entries_per_user
    else:
        weight = alpha * mean_strength
    noise_level = entries_per_user**0.5 + entries_per_item**0.5
    row_reg = REG_COEFFICIENT * (1 + weight) * noise_level * min(noise_level / SPARSE_NOISE_LEVEL, 1) ** 3
    return weight / mean_strength, row_reg


def _choose_rating_reg(objective: Objective, method: str, stats: MatrixStats) -> float:
    standard_deviation = max(stats.mean_square - stats.mean**2, 1e-12) ** 0.5
    if method == "sgd":
        return 0.08 * standard_deviation
    if objective.nu == 1 and not objective.offset:
        return 0.11 * standard_deviation
    return _convert_row_reg(1.55 * standard_deviation * _get_typical_row_length(stats) ** 0.5, objective, stats)


def _convert_row_reg(row_reg: float, objective: Objective, stats: MatrixStats) -> float:
    """Return the λ at which a row of typical length has the L2 coefficient `row_reg`."""
    typical_row_count = (stats.user_count * stats.item_count) ** 0.5
    return row_reg / (_get_typical_row_length(stats) + objective.offset * typical_row_count) ** objective.nu


def _get_typical_row_length(stats: MatrixStats) -> float:
    """Return the geometric mean of the entries per user and the entries per item."""
    return stats.pair_count / (stats.user_count * stats.item_count) ** 0.5
