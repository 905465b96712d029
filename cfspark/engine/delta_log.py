"""The data files of a Delta table, through Delta's JVM classes. Its Python API cannot read a subset of the files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F


@dataclass(frozen=True)
class DataFile:
    """An `add` action. `path` is a URI reference, usually relative; `deletion_vector` is empty if there is none."""

    path: str
    size: int
    deletion_vector: str


class DeltaSnapshot:
    """The latest version of the Delta table at the URI `location`."""

    def __init__(self, spark: SparkSession, location: str) -> None:
        jvm: Any = spark._jvm
        self._spark, self._jvm = spark, jvm
        delta_log_class = jvm.org.apache.spark.sql.delta.DeltaLog
        log_and_snapshot = delta_log_class.forTableWithSnapshot(spark._jsparkSession, location)
        self._log, self._snapshot = log_and_snapshot._1(), log_and_snapshot._2()

    @property
    def exists(self) -> bool:
        return self._snapshot.version() >= 0

    @property
    def qualified_path(self) -> str:
        """The table's directory with its scheme and authority, not URL-encoded."""
        return self._log.dataPath().toString()

    def list_data_files(self) -> list[DataFile]:
        """Return the files that hold the rows of this version."""
        vector = F.concat_ws("@", "deletionVector.pathOrInlineDv", "deletionVector.offset")
        actions = DataFrame(self._snapshot.allFiles().toDF(), self._spark)
        return [DataFile(*row) for row in actions.select("path", "size", vector).collect()]

    def read_data_files(self, files: Sequence[DataFile]) -> DataFrame:
        """Return the rows of `files`, with partition values, column mapping and deletion vectors applied."""
        all_actions = self._snapshot.allFiles()
        paths = self._spark.createDataFrame(pa.table({"path": [file.path for file in files]}))
        selected = DataFrame(all_actions.toDF(), self._spark).join(F.broadcast(paths), "path", "semi")
        action_list = getattr(selected._jdf, "as")(all_actions.encoder()).collectAsList()
        actions = self._jvm.scala.jdk.javaapi.CollectionConverters.asScala(action_list).toSeq()
        rows = self._log.createDataFrame(self._snapshot, actions, False, self._jvm.scala.Option.empty())
        return DataFrame(rows, self._spark)
