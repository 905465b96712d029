"""The loss of a factorisation, expressed as the weights, targets and regularisation that the solvers take."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cfspark.kernels import Array


@dataclass(frozen=True)
class Objective:
    """A loss function and its constants.

    Attributes:
        kind: `implicit` is the loss of Hu, Koren and Volinsky over all cells, in which a negative value is a
            preference of 0 with high confidence. `counts` is the squared error over all cells. `ratings` is the
            squared error over the observed cells.
        reg: The L2 coefficient λ of the latent columns.
        alpha: The confidence of an implicit value is 1 + `alpha` * |value|.
        nu: A row with n entries has the L2 coefficient `reg` * (n + `offset` * rows of the other side) ** `nu`.
        offset: See `nu`.
        mean: The constant that is subtracted from each rating.
        bias_reg: The L2 coefficient of the bias columns.
        social_reg: The coefficient of |x_u - x_f|² for each friendship; 0 if the model has none.
        user_attribute_reg: The coefficient of |x_u - m|² for each attribute of a user, where m is the mean vector of
            the users who have it; 0 if the model has none.
        item_attribute_weight: The scale of the entries of item attributes; 0 if the matrix has none.
    """

    kind: Literal["implicit", "counts", "ratings"]
    reg: float
    alpha: float = 1
    nu: float = 0
    offset: float = 0
    mean: float = 0
    bias_reg: float = 0
    social_reg: float = 0
    user_attribute_reg: float = 0
    item_attribute_weight: float = 0

    def compute_weights_and_targets(self, values: Array) -> tuple[Array, Array]:
        """Return the weight and the target of each matrix entry in `values`, as `kernels.solve` defines them."""
        if self.kind == "implicit":
            weights = np.abs(values) * np.float32(self.alpha)
            return weights, (weights + 1) * (values > 0)
        weight = 1 if self.kind == "ratings" else 0
        return np.full_like(values, weight), values - np.float32(self.mean)

    def compute_reg_scale(self, entry_counts: Array, src_row_count: int) -> Array:
        """Return the L2 coefficient of each row as a multiple of `reg`.

        Args:
            entry_counts: The number of entries of each row; only positive entries count for implicit feedback.
            src_row_count: The number of rows on the other side of the matrix.
        """
        return ((entry_counts + self.offset * src_row_count) ** self.nu).astype(np.float32)
