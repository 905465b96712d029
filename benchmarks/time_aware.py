"""Measure the accuracy of time-aware ranking: `python -m benchmarks.time_aware --help`."""

import pandas as pd

from benchmarks.datasets import END_TIME, read_events
from benchmarks.harness import print_header, print_row, run_parts, start_spark
from cfspark import Config, evaluate

# The number of held-out days, by data set.
NEW_ITEM_TEST_DAYS = {"retail": 28, "journey": 28, "movietweetings": 14, "amazon-beauty": 100, "ta-feng": 14}
REPEAT_TEST_DAYS = {"retail": 28, "journey": 14, "ta-feng": 14}
SYSTEMS = "popularity", "trending", "history", "neighbours", "factors", "model"


def measure_accuracy(options):
    """Print NDCG@10 from `evaluate` with default settings, for every user with a held-out event."""
    spark = start_spark()
    print_header("Data set", "Repeats", "Test days", "Users", *SYSTEMS, "Interval", "Ranking")
    for repeats, test_days in ((False, NEW_ITEM_TEST_DAYS), (True, REPEAT_TEST_DAYS)):
        for name in filter(options.datasets.__contains__, test_days):
            if name in ("retail", "journey"):
                events = read_events(name, options.data)
            else:
                events = pd.read_parquet(options.data / name / "events.parquet")
            path = options.work / f"{name}.parquet"
            events.to_parquet(path, index=False, coerce_timestamps="us")
            config = Config(
                lists={"exclude": {"*": "none"} if repeats else {}},
                evaluation={"test_days": test_days[name], "users": 10**6},
            )
            result = evaluate(spark.read.parquet(str(path)), config, until=END_TIME)
            scores = {system: values["all"] for system, values in result.scores.items()}
            scores.setdefault("factors", scores["model"])
            cells = [f"{scores[system]['ndcg']:.4f}" if system in scores else "" for system in SYSTEMS]
            user_count, interval = f"{scores['model']['users']:,.0f}", f"±{scores['model']['ndcg_error']:.4f}"
            print_row(name, repeats, test_days[name], user_count, *cells, interval, result.ranking)


def add_arguments(parser):
    parser.add_argument("--datasets", nargs="+", choices=NEW_ITEM_TEST_DAYS, default=list(NEW_ITEM_TEST_DAYS))


if __name__ == "__main__":
    run_parts(__doc__, {"accuracy": measure_accuracy}, add_arguments)
