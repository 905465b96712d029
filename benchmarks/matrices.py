"""Input readers, the training problem, and the loss by which every contender is scored. Runs on Python 3.14 too."""

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import sparse

ALPHA = 10
REG_BY_NU = {0: 40, 1: 0.1}
PEER_ITERATIONS = 10
LIST_LENGTH = 100
SHRINKAGE = 10
LOSS_BATCH_SIZE = 50_000


def read_matrix(data_path):
    """Return the users x items matrix of a Parquet input, the user ids and the item ids."""
    table = pq.read_table(data_path)
    users, items = (table[name].combine_chunks().dictionary_encode() for name in ("user", "item"))
    matrix = sparse.csr_matrix((table["value"].to_numpy(), (users.indices.to_numpy(), items.indices.to_numpy())))
    return matrix, users.dictionary, items.dictionary


def read_matrix_and_factors(data_path, model_path):
    """Return the matrix of `data_path`, and the user and item factors of an MLlib-style save in its row order."""
    matrix, user_ids, item_ids = read_matrix(data_path)
    factor_matrices = []
    for side, ids in (("user", user_ids), ("item", item_ids)):
        table = pq.read_table(f"{model_path}/{side}Factors")
        factors = pc.list_flatten(table[1]).to_numpy().reshape(len(table), -1)
        factor_matrices.append(factors[pc.index_in(ids, table[0].combine_chunks()).to_numpy()])
    return matrix, *factor_matrices


def sample_rows(row_count, fraction, min_count):
    """Return a seeded random `fraction` of `range(row_count)`, with at least `min_count` elements."""
    return np.random.default_rng(0).permutation(row_count)[: max(int(fraction * row_count), min_count)]


def compute_loss(matrix, user_factors, item_factors, nu, implicit=True):
    """Return the regularised implicit or explicit ALS loss, independently of any library's own computation."""
    entries = matrix.tocoo()
    loss = 0.0
    if implicit:  # The sum of all squared scores; the loop corrects the observed cells.
        loss = np.sum((user_factors.T @ user_factors).astype(float) * (item_factors.T @ item_factors))
    for start in range(0, entries.nnz, LOSS_BATCH_SIZE):
        batch = slice(start, start + LOSS_BATCH_SIZE)
        scores = np.einsum("ij,ij->i", user_factors[entries.row[batch]], item_factors[entries.col[batch]]).astype(float)
        if implicit:
            loss += np.sum((1 + ALPHA * entries.data[batch]) * (1 - scores) ** 2 - scores**2)
        else:
            loss += np.sum((entries.data[batch] - scores) ** 2)
    for factors, rows in ((user_factors, entries.row), (item_factors, entries.col)):
        loss += REG_BY_NU[nu] * np.bincount(rows).astype(float) ** nu @ np.einsum("ij,ij->i", factors, factors)
    return float(loss)
