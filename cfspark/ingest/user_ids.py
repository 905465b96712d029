"""User ids from the command line and from a file."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from cfspark.engine.jvm import get_file_system
from cfspark.errors import InputError
from cfspark.filesystem import escape_glob, resolve_location, to_uri
from cfspark.ingest.ids import normalise_id
from cfspark.storage.small_frames import create_small_frame


def read_user_ids(spark: SparkSession, ids: Sequence[str], path: str | None = None) -> DataFrame:
    """Return the distinct normalised `ids`, and those on the lines of the file `path`, in the column `user`.

    Raises:
        InputError: `path` does not exist.
    """
    lines = create_small_frame(spark, [[user_id] for user_id in ids], "value string")
    if path:
        if not get_file_system(path, lambda: spark).exists(resolve_location(path)):
            raise InputError(f"Cannot open --file {path}.")
        lines = lines.union(spark.read.text(escape_glob(to_uri(path))))
    unquoted = F.regexp_replace("value", r'^\s*"(.*)"\s*$', "$1")
    return lines.select(normalise_id(unquoted).alias("user")).dropna().distinct()
