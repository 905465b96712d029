"""Measure item attributes, friends and temporal biases: `python -m benchmarks.hybrid --help`."""

from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd
from pyspark.sql import functions as F

from benchmarks.datasets import END_TIME, read_events, split_dataset
from benchmarks.harness import materialise_frames, print_header, print_row, run_parts, start_spark
from benchmarks.shapes import CLUSTER_COUNT, write_shape
from benchmarks.timing import measure_seconds
from cfspark import Config, Evaluation, Lists, Model, factorise, predict, recommend
from cfspark.data.dataset import add_default_columns
from cfspark.data.side_information import SideInformation
from cfspark.data.splits import Split, split_events
from cfspark.evaluation.evaluator import PreparedSplit

COST_SETTINGS = Model(rank=64, iterations=5, tolerance=0)
ROUND_COUNT = 3
ADDED_FRACTION = 0.2  # of the pairs


def measure_items(options):
    """CiteULike without tags, with them, and with the items' tags shuffled."""
    spark = start_spark()
    split = split_dataset(spark, "citeulike", options.data)
    tags = pd.read_parquet(options.data / "citeulike-a/item-tags.parquet")
    tags = pd.DataFrame({"item": tags["item"], "attributes": [[str(tag) for tag in row] for row in tags["tags"]]})
    shuffled_tags = tags.assign(item=np.random.default_rng(0).permutation(tags["item"]))
    print_header("Tags", "Weight", "Recall@50", "Recall@10 among items without events")
    for label, table in (("none", None), ("real", tags), ("shuffled", shuffled_tags)):
        items = None if table is None else spark.createDataFrame(table, "item long, attributes array<string>").cache()
        model = factorise(split.train, items=items)
        recall = _compute_recall(recommend(split.train, model, Lists(n=50), items=_list_items(model)), split.test)
        cold_items = _list_items(model).join(split.train, "item", "anti").cache()
        cold_recall = float("nan")
        if items is not None:
            cold_lists = recommend(split.train, model, Lists(n=10), items=cold_items)
            cold_recall = _compute_recall(cold_lists, split.test.join(cold_items, "item", "semi"))
        print_row(
            label, f"{model.fit.params.objective.item_attribute_weight:.2f}", f"{recall:.4f}", f"{cold_recall:.4f}"
        )


def measure_users(options):
    """Last.fm with all plays of a fifth of the users held out, and a fifth of the other users' pairs."""
    spark = start_spark()
    events = add_default_columns(spark.createDataFrame(read_events("lastfm", options.data))).cache()
    friends = pd.read_csv(options.data / "lastfm-2k/user_friends.dat", sep="\t").set_axis(["user", "friend"], axis=1)
    is_test = (F.pmod(F.xxhash64("user"), F.lit(5)) == 0) | (F.pmod(F.xxhash64("user", "item"), F.lit(5)) == 0)
    split = Split(events.where(~is_test), events.where(is_test), END_TIME, "")
    print_header("Friends", "social_reg", "NDCG@10 without plays", "NDCG@10 with plays")
    for label, rows in (("no", None), ("yes", spark.createDataFrame(friends))):
        with closing(PreparedSplit(split, Config(), SideInformation(friends=rows))) as prepared:
            scores, summary, *_ = prepared.score_model(Config())
            ndcg = scores.user_metrics["ndcg"].groupby(prepared.evaluator.history_counts > 0).mean()
        print_row(label, f"{summary.params.objective.social_reg:.3g}", f"{ndcg[False]:.4f}", f"{ndcg[True]:.4f}")


def measure_ratings(options):
    """RMSE on the latest fifth of the ratings, with and without temporal biases."""
    spark = start_spark()
    ml_100k = pd.read_csv(options.data / "ml-100k/u.data", sep="\t", names=["user", "item", "value", "time"])
    tables = {
        "ML-100K": ml_100k.assign(time=pd.to_datetime(ml_100k["time"], unit="s")),
        "MovieTweetings": pd.read_parquet(options.data / "movietweetings/events.parquet"),
    }
    print_header("Data set", "Without", "With", "Default")
    for name, table in tables.items():
        (split,) = split_events(spark.createDataFrame(table).cache(), Evaluation(split="time"), END_TIME)
        cells = []
        for temporal_biases in (False, True, None):
            model = factorise(split.train, Model(temporal_biases=temporal_biases), ratings=True)
            rmse = predict(model, split.test).selectExpr("sqrt(avg(pow(prediction - value, 2)))").collect()[0][0]
            cells.append(f"{rmse:.4f}")
        print_row(name, *cells[:2], f"{cells[2]}, {model.temporal_record.describe_validation()}")


def measure_cost(options):
    """Training time with as many item attributes, friend entries or user attributes as a fifth of the pairs."""
    spark = start_spark()
    pairs = spark.read.parquet(str(write_shape(options.shape, options.work)))
    entry_count = ADDED_FRACTION * pairs.count()

    def store_rows(name, rows):
        rows.write.parquet(str(options.work / name), "overwrite")
        return spark.read.parquet(str(options.work / name))

    def make_attributes(column):
        ids = pairs.select(column).distinct()
        indices = F.sequence(F.lit(1), F.lit(round(entry_count / ids.count())))
        labels = F.transform(
            indices, lambda index: F.concat_ws("=", index, F.pmod(F.hash(column, index), F.lit(CLUSTER_COUNT)))
        )
        return store_rows(f"{column}-attributes", ids.withColumn("attributes", labels))

    users = pairs.select("user").toArrow()["user"].unique().to_numpy()
    friendships = np.random.default_rng(0).choice(users, (int(entry_count / 2), 2))  # each is two entries
    inputs = {
        "items": make_attributes("item"),
        "friends": store_rows("friends", spark.createDataFrame(pd.DataFrame(friendships, columns=["user", "friend"]))),
        "users": make_attributes("user"),
    }

    def train_model(pairs, **side):
        # The random attributes predict nothing, so their weight is forced.
        model = factorise(pairs, COST_SETTINGS.copy_with(item_attribute_weight=0.5), **side)
        materialise_frames(model.users, model.items)
        model.unpersist()

    samples = {name: rows.limit(10_000) for name, rows in inputs.items()}
    train_model(pairs.limit(100_000), **samples)  # loads the kernels
    variants = {"none": {}} | {name: {name: rows} for name, rows in inputs.items()}
    rounds = [
        [measure_seconds(partial(train_model, pairs, **side)) for side in variants.values()] for _ in range(ROUND_COUNT)
    ]
    medians = np.median(rounds, axis=0)
    print_header("Side information", "Median seconds", "Ratio")
    for name, seconds in zip(variants, medians, strict=True):
        print_row(name, seconds, f"{seconds / medians[0]:.2f}x")


def _list_items(model):
    return model.items.select(F.col("id").alias("item"), F.lit(True).alias("available"))


def _compute_recall(lists, test_pairs):
    """Return the mean, over the users of `test_pairs`, of the fraction of their pairs that `lists` contain."""
    matches = test_pairs.join(lists, ["user", "item"], "left").groupBy("user")
    return matches.agg((F.count("rank") / F.count("*")).alias("recall")).select(F.avg("recall")).collect()[0][0]


if __name__ == "__main__":
    run_parts(
        __doc__, {"items": measure_items, "users": measure_users, "ratings": measure_ratings, "cost": measure_cost}
    )
