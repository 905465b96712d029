"""Text decoding and JSON schema inference in the JVM."""

from typing import Any

from pyspark.errors import IllegalArgumentException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from cfspark.errors import InputError


def decode_text(spark: SparkSession, data: bytes, encoding: str) -> str:
    """Decode `data` as Spark's readers do. Python's codecs differ from Java's charsets in name and in behaviour.

    Raises:
        InputError: If Java does not support `encoding`.
    """
    jvm: Any = spark._jvm
    try:
        charset = jvm.java.nio.charset.Charset.forName(encoding)
    except IllegalArgumentException:
        raise InputError(f"encoding = {encoding!r} is not a charset that Java supports.") from None
    return charset.decode(jvm.java.nio.ByteBuffer.wrap(data)).toString()


def infer_json_schema(documents: DataFrame) -> T.StructType:
    """Return the merged schema of a column of JSON documents, with every primitive as a string.

    PySpark 4.1 does not accept a DataFrame in `DataFrameReader.json`.
    """
    spark = documents.sparkSession
    jvm: Any = spark._jvm
    dataset = getattr(documents._jdf, "as")(jvm.org.apache.spark.sql.Encoders.STRING())
    reader = spark._jsparkSession.read().option("primitivesAsString", True).option("mode", "DROPMALFORMED")
    return DataFrame(reader.json(dataset), spark).schema
