"""The nightly job on single-machine libraries: DuckDB, irspack, similaripy, Faiss and delta-rs.

It aggregates, trains ten iterations, finds 100 neighbours for each item and ten new items for each user, and writes
five Delta tables. It has no ledger, checks, ranker or MLflow run, and a later night repeats all its work.
"""

from time import perf_counter

import duckdb
import faiss
import numpy as np
import pyarrow as pa
import similaripy
from deltalake import write_deltalake
from irspack import IALSRecommender
from scipy import sparse

from benchmarks.matrices import ALPHA, PEER_ITERATIONS, REG_BY_NU

NEIGHBOUR_COUNT, LIST_LENGTH = 100, 10
SEARCH_LENGTH = 50  # Faiss cannot exclude a user's items, so they are removed from a longer list.


def run_job(events_query, root, rank):
    """Run the job on the (user, item, value) rows of a DuckDB query, and return the seconds of each stage."""
    stage_seconds, start_time = {}, perf_counter()

    def finish_stage(stage, **tables):
        for name, columns in tables.items():
            write_deltalake(f"{root}/{name}", pa.table(columns))
        stage_seconds[stage] = perf_counter() - start_time - sum(stage_seconds.values())

    columns = '"user", item, ln(1 + sum(value))::FLOAT AS value'
    pairs = duckdb.sql(f"SELECT {columns} FROM ({events_query}) GROUP BY ALL HAVING sum(value) > 0").to_arrow_table()
    users, items = (pairs[name].combine_chunks().dictionary_encode() for name in ("user", "item"))
    matrix = sparse.csr_matrix((pairs["value"].to_numpy(), (users.indices.to_numpy(), items.indices.to_numpy())))
    user_ids, item_ids = users.dictionary, items.dictionary
    finish_stage("ingest", interactions=pairs)

    options = {"alpha0": 1, "reg": REG_BY_NU[0], "nu": 0, "loss_type": "ORIGINAL", "train_epochs": PEER_ITERATIONS}
    model = IALSRecommender(ALPHA * matrix, n_components=rank, **options).learn()
    user_factors, item_factors = model.get_user_embedding(), model.get_item_embedding()
    finish_stage(
        "train",
        user_factors={"id": user_ids, "factors": pa.FixedSizeListArray.from_arrays(user_factors.ravel(), rank)},
        item_factors={"id": item_ids, "factors": pa.FixedSizeListArray.from_arrays(item_factors.ravel(), rank)},
    )

    similarities = similaripy.cosine(matrix.T.tocsr(), k=NEIGHBOUR_COUNT, verbose=False).tocoo()
    neighbours = {"item": item_ids.take(similarities.row), "neighbour": item_ids.take(similarities.col)}
    finish_stage("neighbours", neighbours=neighbours | {"similarity": similarities.data})

    scores, candidates = faiss.knn(user_factors, item_factors, SEARCH_LENGTH, faiss.METRIC_INNER_PRODUCT)
    candidate_users = np.broadcast_to(np.arange(len(candidates))[:, None], candidates.shape)
    is_new = np.asarray(matrix[candidate_users.ravel(), candidates.ravel()] == 0).reshape(candidates.shape)
    is_listed = is_new & (is_new.cumsum(axis=1) <= LIST_LENGTH)
    lists = {"user": user_ids.take(candidate_users[is_listed]), "item": item_ids.take(candidates[is_listed])}
    finish_stage("recommend", recommendations=lists | {"score": scores[is_listed]})
    return {"stage_seconds": stage_seconds}
