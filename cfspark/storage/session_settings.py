"""The session settings that a command pins, so that its results do not depend on the cluster's defaults."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import SparkSession

PINNED_SETTINGS = {
    "spark.sql.ansi.enabled": "true",
    "spark.sql.caseSensitive": "false",
    "spark.sql.timestampType": "TIMESTAMP_LTZ",
    "spark.sql.codegen.hugeMethodLimit": "8000",  # the JVM interprets a larger method, which parses 4 times slower
    "spark.sql.legacy.javaCharsets": "true",
    "spark.sql.legacy.codingErrorAction": "true",  # an undecodable byte becomes U+FFFD, and its row is rejected
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
    "spark.sql.legacy.parquet.nanosAsLong": "true",  # Spark cannot otherwise read pandas' nanosecond timestamps
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.files.ignoreCorruptFiles": "false",
    "spark.sql.files.ignoreMissingFiles": "false",
    "spark.sql.sources.partitionOverwriteMode": "static",
    "spark.databricks.delta.autoCompact.enabled": "false",
    # A deletion vector would leave an erased user's rows in their data file.
    "spark.databricks.delta.delete.deletionVectors.persistent": "false",
    "spark.databricks.delta.merge.deletionVectors.persistent": "false",
    "spark.databricks.delta.update.deletionVectors.persistent": "false",
    # VACUUM must accept and obey the retention that it is given.
    "spark.databricks.delta.retentionDurationCheck.enabled": "false",
    "spark.databricks.delta.vacuum.retentionWindowIgnore.enabled": "false",
}
# New tables get only Delta's default features, and no write is skipped as a repeated transaction.
UNSET_PREFIXES = "spark.databricks.delta.properties.defaults.", "spark.databricks.delta.write.txn"


@contextmanager
def pin_session_settings(spark: SparkSession, timezone: str) -> Iterator[None]:
    """Apply `PINNED_SETTINGS` and `timezone` to the session, and restore its previous settings on exit."""
    previous_settings = spark.conf.getAll
    settings = PINNED_SETTINGS | {"spark.sql.session.timeZone": timezone}
    unset_keys = [key for key in previous_settings if key.startswith(UNSET_PREFIXES)]
    for key in unset_keys:
        spark.conf.unset(key)
    for key, value in settings.items():
        spark.conf.set(key, value)
    try:
        yield
    finally:
        for key in [*settings, *unset_keys]:
            if key in previous_settings:
                spark.conf.set(key, previous_settings[key])
            else:
                spark.conf.unset(key)
