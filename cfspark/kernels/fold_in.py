"""One user's normal equations against fixed item factors, as training solves them."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import nnls

from cfspark.kernels import Array
from cfspark.kernels.objective import Objective

MIN_RIDGE = 1e-9  # keeps the equations solvable when lambda is 0


@dataclass(frozen=True)
class UserSolver:
    """Solves users of a trained model. With `biased`, item factors end in (1, μ + b) and user vectors in (b, 1)."""

    objective: Objective
    item_gram: Array
    item_count: int
    biased: bool
    nonnegative: bool

    def solve_user(self, item_factors: Array, values: Array, attribute_vectors: Array | None = None) -> Array:
        """Return the vector of a user with the `values` for the rows of `item_factors`.

        `attribute_vectors` has the mean user vector of each of the user's attributes. A user without values gets
        their mean.
        """
        if attribute_vectors is not None and not len(values):
            return attribute_vectors.mean(axis=0)
        item_factors = item_factors.astype(np.float64)
        _, targets = self.objective.compute_weights_and_targets(values)
        if self.biased:
            targets = values - item_factors[:, -1]
            item_factors = item_factors[:, :-1]
        matrix = self._build_normal_matrices(item_factors[None], values[None])[0]
        right_side = targets @ item_factors
        if attribute_vectors is not None:
            latent = np.arange(len(matrix) - self.biased)
            matrix[latent, latent] += self.objective.user_attribute_reg * len(attribute_vectors)
            right_side[latent] += self.objective.user_attribute_reg * attribute_vectors.sum(axis=0)[latent]
        if self.nonnegative:
            cholesky = np.linalg.cholesky(matrix)
            return nnls(cholesky.T, np.linalg.solve(cholesky, right_side))[0]
        vector = np.linalg.solve(matrix, right_side)
        return np.append(vector, 1) if self.biased else vector

    def compute_contributions(self, history_factors: Array, values: Array, target_factors: Array) -> Array:
        """Split implicit ALS scores into one term per history item (Hu, Koren and Volinsky, section 5).

        Args:
            history_factors: Users by history length by rank.
            values: Users by history length.
            target_factors: Users by targets by rank.

        Returns:
            Users by targets by history length: c_uj y_i' W_u y_j, where W_u inverts the user's normal matrix.
        """
        _, confidences = self.objective.compute_weights_and_targets(values)
        matrices = self._build_normal_matrices(history_factors, values)
        return np.linalg.solve(matrices, target_factors.mT).mT @ history_factors.mT * confidences[:, None, :]

    def invert_shared_matrix(self) -> Array:
        """Return the inverse of the item Gram matrix plus the ridge of a user with one item."""
        ridge = self.objective.reg * self.objective.compute_reg_scale(np.array(1), self.item_count)
        ridge += 1e-6 * self.item_gram.diagonal().max() + MIN_RIDGE
        return np.linalg.inv(self.item_gram + ridge * np.eye(len(self.item_gram))).astype(np.float32)

    def _build_normal_matrices(self, factors: Array, values: Array) -> Array:
        objective = self.objective
        weights, _ = objective.compute_weights_and_targets(values)
        matrices = ((factors.mT * weights[:, None, :]) @ factors).astype(np.float64)
        if objective.kind == "ratings":
            counts = np.full(len(values), values.shape[1])
        else:
            counts = (values > 0).sum(axis=1)
            matrices += self.item_gram
        row_reg = objective.reg * objective.compute_reg_scale(counts, self.item_count)
        ridges = np.repeat(row_reg[:, None].astype(np.float64), factors.shape[2], axis=1)
        if self.biased:
            ridges[:, -1] = objective.bias_reg
        diagonal = np.arange(factors.shape[2])
        matrices[:, diagonal, diagonal] += ridges + MIN_RIDGE
        return matrices
