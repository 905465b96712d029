"""The Surprise library, on Python 3.14. An algorithm is the name of its class, with keyword `options`."""

import pandas as pd
import surprise

from benchmarks.timing import measure_best_seconds


def compute_rmse(algorithm, options, training_path, test_path):
    """Fit the algorithm to one Parquet file of (user, item, value), and score it on another."""
    model = getattr(surprise, algorithm)(**options).fit(_read_trainset(training_path))
    predictions = model.test(pd.read_parquet(test_path).to_numpy().tolist())
    return {"rmse": surprise.accuracy.rmse(predictions, verbose=False)}


def time_fit(algorithm, training_path):
    """Return the best of three fits with the default options, excluding the indexing of the ids."""
    model, trainset = getattr(surprise, algorithm)(), _read_trainset(training_path)
    return {"seconds": measure_best_seconds(lambda: model.fit(trainset))}


def _read_trainset(path):
    return surprise.Dataset.load_from_df(pd.read_parquet(path), surprise.Reader()).build_full_trainset()
