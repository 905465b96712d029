"""Compare the rating models with Surprise and scikit-learn: `python -m benchmarks.ratings DATA`."""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import functions as F
from scipy import sparse
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from benchmarks.contenders.cfspark_kernels import build_local_blocks
from benchmarks.datasets import read_events
from benchmarks.harness import print_header, print_row, run_contender, start_spark
from benchmarks.timing import measure_best_seconds, measure_seconds
from cfspark import Knn, Model, factorise, predict, predict_by_neighbours
from cfspark.factorisation.fitting import fit_factors

# Each value is (cfspark's settings, Surprise's algorithm, its options).
ACCURACY_CASES = {
    "biases": (Model(method="biases"), "BaselineOnly", {}),
    "SGD": (Model(method="sgd"), "SVD", {"random_state": 0}),
    "ALS": (Model(), "SVD", {"random_state": 0}),
    "NMF": (Model(method="nmf"), "NMF", {"random_state": 0}),
    "user kNN": (Knn(between="users"), "KNNWithMeans", {"sim_options": {"name": "pearson"}}),
    "item kNN": (Knn(), "KNNWithMeans", {"sim_options": {"name": "pearson", "user_based": False}}),
}
# Each value is (cfspark's settings, Surprise's algorithm).
SPEED_CASES = {
    "SGD, rank 100, 20 epochs": (Model(method="sgd", rank=100, iterations=20, holdout=0), "SVD"),
    "ALS, rank 100": (Model(rank=100), "SVD"),
    "NMF on ratings, rank 15": (Model(method="nmf", rank=15), "NMF"),
}


def compute_rmse(spark, settings, training_path, test_path):
    training_ratings, test_ratings = spark.read.parquet(str(training_path)), spark.read.parquet(str(test_path))
    if isinstance(settings, Knn):
        predictions = predict_by_neighbours(training_ratings, test_ratings, settings)
    else:
        predictions = predict(factorise(training_ratings, settings, ratings=True), test_ratings)
    return predictions.select(F.sqrt(F.avg((F.col("prediction") - F.col("value")) ** 2))).first()[0]


def fit_without_spark(pairs, settings, ratings):
    """Train from raw ids in this process, as a single task does, and return the summary."""
    table = pa.Table.from_pandas(pairs.astype({"value": "f4"}), preserve_index=False)
    return fit_factors(settings, ratings, build_local_blocks(table, implicit=not ratings))[1]


def compare_accuracy(data_directory, work_directory):
    spark, ratings, folds = start_spark(), read_events("ml-100k", data_directory), []
    for fold in range(1, 6):
        test_ratings = pd.read_csv(
            data_directory / f"ml-100k/u{fold}.test", sep="\t", usecols=range(3), names=ratings.columns
        )
        paths = {f"{name}_path": work_directory / f"{name}-{fold}.parquet" for name in ("training", "test")}
        pd.concat([ratings, test_ratings]).drop_duplicates(keep=False).to_parquet(paths["training_path"], index=False)
        test_ratings.to_parquet(paths["test_path"], index=False)
        folds.append(paths)
    print_header("RMSE on ML-100K, five folds", "Surprise", "cfspark")
    for label, (settings, algorithm, options) in ACCURACY_CASES.items():
        run_surprise = partial(run_contender, "surprise_peer.compute_rmse", algorithm=algorithm, options=options)
        peer_rmse = np.mean([run_surprise(**paths)["rmse"] for paths in folds])
        rmse = np.mean([compute_rmse(spark, settings, **paths) for paths in folds])
        print_row(label, f"{peer_rmse:.4f}", f"{rmse:.4f}")


@threadpool_limits.wrap(1)
def compare_speed(data_directory, work_directory):
    def print_result(label, peer_seconds, fit_model):
        seconds = measure_best_seconds(fit_model)
        print_row(label, f"{peer_seconds:.3f}", f"{seconds:.3f}", f"{peer_seconds / seconds:.1f}x")

    print_header("One core, compiled kernels, no Spark", "Peer, s", "cfspark, s", "Ratio")
    ratings, training_path = read_events("ml-100k", data_directory), work_directory / "ratings.parquet"
    ratings.to_parquet(training_path, index=False)
    for label, (settings, algorithm) in SPEED_CASES.items():
        peer_seconds = run_contender("surprise_peer.time_fit", algorithm=algorithm, training_path=training_path)[
            "seconds"
        ]
        print_result(
            f"{label}: Surprise {algorithm}", peer_seconds, partial(fit_without_spark, ratings, settings, True)
        )
    counts = pd.read_parquet(data_directory / "gowalla/train.parquet").assign(value=1.0)
    matrix = sparse.csr_array((counts["value"].astype("f4"), (counts["user"], counts["item"])))
    settings = Model(method="nmf", rank=32, iterations=200, tolerance=0)
    losses = np.array(fit_without_spark(counts, settings, False).losses)
    for solver in ("mu", "cd"):
        peer = NMF(32, solver=solver, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            peer_seconds = measure_seconds(partial(peer.fit, matrix))
        # The two reach different local minima, so cfspark is timed to within 0.1% of the peer's loss.
        peer_loss = peer.reconstruction_err_**2
        iterations = int(np.sum(losses > 1.001 * peer_loss)) + 1
        fit_model = partial(fit_without_spark, counts, settings.copy_with(iterations=iterations), False)
        label = f"NMF on Gowalla, rank 32: scikit-learn {solver}, loss {peer_loss:.0f} / {fit_model().loss:.0f}"
        print_result(label, peer_seconds, fit_model)


PARTS = {"speed": compare_speed, "accuracy": compare_accuracy}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory of the public data sets")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        for part in options.parts:
            PARTS[part](options.data, Path(work_directory))


if __name__ == "__main__":
    main()
