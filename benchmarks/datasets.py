"""Public data sets as training and test events. docs/accuracy.md lists the files and their sources."""

from datetime import UTC, datetime

import pandas as pd

from cfspark import Evaluation
from cfspark.cli.demo import get_demo_settings
from cfspark.data.dataset import add_default_columns
from cfspark.data.splits import Split, split_events

END_TIME = datetime(2030, 1, 1, tzinfo=UTC)  # Later than every event.
DATASET_NAMES = "retail", "lastfm", "steam", "journey", "gowalla", "citeulike", "ml-100k", "ml-1m", "steam-purchases"
PUBLISHED_SPLIT_DIRECTORIES = {"gowalla": "gowalla", "citeulike": "citeulike-a", "ml-1m": "ml-1m-ncf"}
TSV_PATHS = {
    "lastfm": "lastfm-2k/user_artists.dat",
    "steam": "steam/game_play.dat",
    "steam-purchases": "steam/game_purchase.dat",
}


def read_events(name, directory):
    """Return a pandas DataFrame of (user, item[, value][, time]) for a data set without a published split."""
    if name == "retail":
        paths = sorted(directory.glob("online-retail/by-day/*"))
        events = pd.concat(pd.read_csv(path, dtype={"StockCode": str}) for path in paths)
        events = events.dropna(subset="CustomerID").astype({"CustomerID": int, "InvoiceDate": "datetime64[us]"})
        events = events[["CustomerID", "StockCode", "Quantity", "InvoiceDate"]]
    elif name == "journey":
        events = pd.read_parquet(get_demo_settings()["sources"][0]["path"])
        events = events[["household_id", "product_id", "quantity", "transaction_timestamp"]]
    elif name == "ml-100k":
        events = pd.read_csv(directory / "ml-100k/u.data", sep="\t", header=None).iloc[:, :3]
    else:
        events = pd.read_csv(directory / TSV_PATHS[name], sep="\t")
    return events.set_axis(["user", "item", "value", "time"][: events.shape[1]], axis=1)


def split_dataset(spark, name, directory):
    """Return the published split if there is one, else hold out the last 28 days, else a random fifth of the pairs."""
    if name in PUBLISHED_SPLIT_DIRECTORIES:
        paths = (directory / PUBLISHED_SPLIT_DIRECTORIES[name] / f"{side}.parquet" for side in ("train", "test"))
        train, test = (add_default_columns(spark.read.parquet(str(path)).select("user", "item")) for path in paths)
        return Split(train, test, END_TIME, "the published split")
    events = spark.createDataFrame(read_events(name, directory)).cache()
    return split_events(events, Evaluation(test_days=28), END_TIME)[0]
