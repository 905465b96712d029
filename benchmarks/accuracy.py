"""Compare accuracy with published results and with the peers' defaults: `python -m benchmarks.accuracy DATA`.

`cfspark.evaluate` makes its own split, so published splits are scored with its `PreparedSplit`.
"""

import argparse
import itertools
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
from pyspark.ml.recommendation import ALS
from pyspark.sql import functions as F
from scipy import sparse

from benchmarks.datasets import DATASET_NAMES, split_dataset
from benchmarks.harness import print_header, print_row, run_contender, start_spark
from cfspark import Config, Model, factorise, predict, sweep
from cfspark.data.side_information import SideInformation
from cfspark.evaluation.evaluator import PreparedSplit

ALL_USERS = 10**6
K = 10
ALPHA_AND_REG_SCALES = list(itertools.product((1 / 3, 1, 3), (0.5, 1, 2)))  # Multiples of the defaults.


def score_split(split, config):
    with closing(PreparedSplit(split, config, SideInformation())) as prepared:
        return prepared.score_model(config).model.scores["all"]


def compare_with_published(spark, options):
    print_header("Data", "Metric", "Published", "cfspark")
    # Rendle et al.: unobserved weight 0.3, lambda 0.007, nu 1.
    settings = Model(rank=64, alpha=1 / 0.3, reg=0.007 * 1.3 / 0.3, nu=1, offset=0.3, iterations=12, tolerance=0)
    model = factorise(split_dataset(spark, "ml-1m", options.data).train, settings)
    test_rows = spark.read.parquet(str(options.data / "ml-1m-ncf/test.parquet"))
    candidates = test_rows.select(
        "user", F.posexplode(F.concat(F.array("item"), "negatives")).alias("position", "item")
    )
    predictions = predict(model, candidates).toArrow().to_pandas()
    scores = predictions.pivot(index="user", columns="position", values="prediction").to_numpy()
    ranks = (scores[:, 1:] > scores[:, :1]).sum(axis=1)
    print_row("ML-1M", "HR@10", "0.722", f"{np.mean(ranks < 10):.4f}")
    print_row("ML-1M", "NDCG@10", "0.445", f"{np.mean((ranks < 10) / np.log2(ranks + 2)):.4f}")
    settings = Model(rank=50, alpha=345.4, reg=1e-5, iterations=60, tolerance=0)
    for k, published_recall in ((50, "0.0779"), (100, "0.1388")):
        config = Config(model=settings, events={"scaling": "binary"}, evaluation={"users": ALL_USERS, "k": k})
        recall = score_split(split_dataset(spark, "citeulike", options.data), config)["recall"]
        print_row("CiteULike", f"Recall@{k}", published_recall, f"{recall:.4f}")


def compare_with_lightgcn(spark, options):
    """Tune three keys on a validation split of Gowalla's training pairs, then score the published test split once."""
    split = split_dataset(spark, "gowalla", options.data)
    grid = {"model.reg": [1.5, 3], "lists.blend": [0.2, 0.35], "lists.popularity_discount": [0, 0.1]}
    config = Config(
        events={"scaling": "binary"},
        model={"rank": 1024, "alpha": 60, "nu": 0.5, "offset": 0.1},
        compute={"memory_mb": 4096},
        sweep={"grid": grid, "metric": "recall"},
        evaluation={"k": 20, "test_share": 0.1, "users": 10_000},
    )
    result = sweep(split.train, config, on_result=lambda trial: print(trial.params, trial.value, flush=True))
    scores = score_split(split, result.config.override({"evaluation.users": ALL_USERS}))
    print_header("Gowalla", "Recall@20", "NDCG@20")
    print_row("LightGCN, published", "0.1820", "0.1547")
    print_row(f"cfspark {result.best.params}", f"{scores['recall']:.4f}", f"{scores['ndcg']:.4f}")


def train_default_mllib(spark, matrix):
    entries = matrix.tocoo()
    ratings = spark.createDataFrame(pd.DataFrame({"user": entries.row, "item": entries.col, "rating": entries.data}))
    model = ALS(implicitPrefs=True, seed=0).fit(ratings)
    factor_matrices = [np.zeros((row_count, model.rank), "f4") for row_count in matrix.shape]
    for factors, frame in zip(factor_matrices, (model.userFactors, model.itemFactors), strict=True):
        table = frame.toArrow()
        factors[table["id"].to_numpy()] = table["features"].to_pylist()
    return factor_matrices


def train_default_implicit(matrix):
    with tempfile.TemporaryDirectory() as directory:
        paths = {"matrix_path": Path(directory, "matrix.npz"), "factors_path": Path(directory, "factors.npz")}
        sparse.save_npz(paths["matrix_path"], matrix)
        run_contender("implicit_peer.train_default_model", **paths)
        with np.load(paths["factors_path"]) as factors:
            return factors["users"], factors["items"]


def score_peer_defaults(spark, prepared):
    """Return the NDCG of MLlib's and implicit's defaults on raw counts, without seen items."""
    counts = prepared.split.train.groupBy("user", "item").agg(F.sum("value").alias("total")).toArrow().to_pandas()
    (users, user_ids), (items, item_ids) = pd.factorize(counts["user"]), pd.factorize(counts["item"])
    seen_items = sparse.csr_array((np.ones(len(users)), (users, items)))
    matrix = sparse.csr_matrix((counts["total"].clip(lower=0), (users, items)), dtype=float)
    matrix.eliminate_zeros()
    evaluator, ndcg_values = prepared.evaluator, []
    test_users, popular_items = evaluator.history_counts.index, evaluator.user_counts.nlargest(K).index
    for user_factors, item_factors in (train_default_mllib(spark, matrix), train_default_implicit(matrix)):
        rows = []
        for user_id, user in zip(test_users, user_ids.get_indexer(test_users), strict=True):
            top_items = popular_items
            if user >= 0:
                scores = item_factors @ user_factors[user]
                scores[seen_items[[user]].indices] = -np.inf
                top_items = item_ids[np.argsort(-scores)[:K]]
            rows += [(user_id, item_id, rank) for rank, item_id in enumerate(top_items, 1)]
        lists = pd.DataFrame(rows, columns=["user", "item", "rank"])
        ndcg_values.append(evaluator.score_lists(lists).scores["all"]["ndcg"])
    return ndcg_values


def search_near_defaults(prepared, default_values):
    """Return the test NDCG at each of ALPHA_AND_REG_SCALES, and the best NDCG after also trying other ranks."""

    def compute_ndcg(params):
        return prepared.score_model(prepared.config.override(params)).model.scores["all"]["ndcg"]

    grid = [
        {
            "model.alpha": default_values["model.alpha"] * alpha_scale,
            "model.reg": default_values["model.reg"] * reg_scale * alpha_scale**0.75,
        }
        for alpha_scale, reg_scale in ALPHA_AND_REG_SCALES
    ]
    grid_ndcg = np.array([compute_ndcg(params) for params in grid])
    other_ranks = {64, 128, 256} - {default_values["model.rank"]}
    rank_ndcg = [compute_ndcg(grid[grid_ndcg.argmax()] | {"model.rank": rank}) for rank in other_ranks]
    return grid_ndcg, max(*grid_ndcg, *rank_ndcg)


def compare_defaults(spark, options):
    """Score the default factor model without time-aware ranking. The search is scored on the test split itself."""
    print_header("NDCG@10", "Popularity", "Neighbours", "MLlib", "implicit", "cfspark", "Best of a search", "Gap")
    config = Config(evaluation={"users": 10_000, "k": K}, lists={"ranking": "factors"})
    relative_ndcg = {}
    for name in options.datasets:
        with closing(PreparedSplit(split_dataset(spark, name, options.data), config, SideInformation())) as prepared:
            result, _ = prepared.evaluate_systems()
            grid_ndcg, best_ndcg = search_near_defaults(prepared, result.resolved_values)
            peer_ndcg = score_peer_defaults(spark, prepared)
        relative_ndcg[name] = grid_ndcg / grid_ndcg.max()
        ndcg = {system: scores["all"]["ndcg"] for system, scores in result.scores.items()}
        values = (ndcg["popularity"], ndcg["neighbours"], *peer_ndcg, ndcg["model"], best_ndcg)
        print_row(name, *(f"{value:.4f}" for value in values), f"{1 - ndcg['model'] / best_ndcg:.1%}")
    print_header("Held-out data set", "Best scales of the other data sets", "Gap to its best scales")
    for name, values in relative_ndcg.items():
        best_index = np.argmax(sum(relative_ndcg.values()) - values)
        scales = "alpha x{:.2g}, lambda x{:.2g}".format(*ALPHA_AND_REG_SCALES[best_index])
        print_row(name, scales, f"{1 - values[best_index]:.1%}")


PARTS = {
    "published": compare_with_published,
    "gowalla": compare_with_lightgcn,
    "defaults": compare_defaults,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory of the public data sets")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--datasets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES, help="for `defaults`")
    options = parser.parse_args()
    spark = start_spark(**{"spark.sql.session.timeZone": "UTC"})
    for part in options.parts:
        PARTS[part](spark, options)


if __name__ == "__main__":
    main()
