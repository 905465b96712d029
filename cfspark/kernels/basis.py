"""Changes of basis that preserve every score. All of them are computed from k x k Gram matrices."""

import numpy as np

from cfspark.kernels import Array


def compute_balancing_transforms(left_gram: Array, right_gram: Array) -> tuple[Array, Array]:
    """Find the transforms that minimise the L2 penalty of two factor matrices without changing their product.

    Args:
        left_gram: The Gram matrix of the left factors, with each row weighted by its regularisation scale.
        right_gram: The same for the right factors.
    Returns: Matrices A and B with A B' = I, for which A' left_gram A equals B' right_gram B.
    """
    left_root, left_inverse_root = _compute_square_roots(left_gram)
    right_root, right_inverse_root = _compute_square_roots(right_gram)
    u, singular_values, vt = np.linalg.svd(left_root @ right_root)
    # The final factor u' returns to the original basis, which keeps the transforms near the identity.
    scaling = np.sqrt(singular_values)[:, None] * u.T
    return left_inverse_root @ u @ scaling, right_inverse_root @ vt.T @ scaling


def solve_procrustes(cross_gram: Array) -> Array:
    """Return the orthogonal matrix R that minimises |Y R - Z|, where `cross_gram` is Y'Z."""
    u, _, vt = np.linalg.svd(cross_gram)
    return u @ vt


def decompose_gram(gram: Array) -> Array:
    """Return a k x k matrix R with R'R = `gram`."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T


def _compute_square_roots(gram: Array) -> tuple[Array, Array]:
    """Return the square root of `gram` and its inverse. Eigenvalues are clamped, because `gram` may be singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    roots = np.sqrt(np.maximum(eigenvalues, max(eigenvalues[-1] * 1e-6, 1e-30)))
    return (eigenvectors * roots) @ eigenvectors.T, (eigenvectors / roots) @ eigenvectors.T
