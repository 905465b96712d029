"""The column names and types of the DataFrames that models accept and return."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.engine.frames import inherit_source
from cfspark.errors import InputError

VECTOR_TYPE = T.ArrayType(T.FloatType())


def validate_id_columns(frame: DataFrame, parameter: str = "interactions") -> None:
    """Check that `frame` has integer or string columns `user` and `item`.

    Without this check, Spark would resolve a missing `user` column to the function `current_user()`.

    Args:
        frame: The DataFrame to check.
        parameter: Its name in the error message.
    Raises: InputError, if either column is missing or has another type.
    """
    for name in ("user", "item"):
        if name not in frame.columns:
            raise InputError(f"The {parameter} need a column {name!r}; they have {', '.join(frame.columns)}.")
        data_type = get_column_type(frame, name)
        if not isinstance(data_type, T.IntegralType | T.StringType):
            raise InputError(
                f"Ids must be integers or strings, but column {name!r} of the {parameter} "
                f"has type {data_type.simpleString()}."
            )


def select_pairs(interactions: DataFrame, *extra_columns: str) -> DataFrame:
    """Select (user, item, value) and `extra_columns`. `value` is cast to float, and is 1 if the column is absent.

    Raises: InputError, if the id columns are invalid.
    """
    validate_id_columns(interactions)
    value = F.col("value") if "value" in interactions.columns else F.lit(1)
    pairs = interactions.select("user", "item", value.cast("float").alias("value"), *extra_columns)
    return inherit_source(pairs, interactions)


def swap_user_and_item(interactions: DataFrame) -> DataFrame:
    """Exchange the contents of the columns `user` and `item`.

    Raises: InputError, if the id columns are invalid.
    """
    validate_id_columns(interactions)
    return interactions.withColumns({"user": F.col("item"), "item": F.col("user")})


def build_struct_type(**fields: T.DataType) -> T.StructType:
    """Return a struct type with one nullable field per keyword, in order."""
    return T.StructType([T.StructField(name, data_type) for name, data_type in fields.items()])


def get_column_type(frame: DataFrame, name: str) -> T.DataType:
    """Return the type of column `name` of `frame`."""
    return frame.schema[name].dataType


def compute_dot_product(left: Column, right: Column) -> Column:
    """Return the dot product of two columns of equally long vectors; it is null where either is null."""

    def multiply_vectors(left_vectors: pa.Array, right_vectors: pa.Array) -> pa.Array:
        is_valid = pc.and_(left_vectors.is_valid(), right_vectors.is_valid())
        valid_mask = is_valid.to_numpy(zero_copy_only=False)
        products = np.zeros(len(is_valid), np.float32)
        if is_valid.true_count:
            left_matrix, right_matrix = (
                vectors.filter(is_valid).flatten().to_numpy().reshape(is_valid.true_count, -1)
                for vectors in (left_vectors, right_vectors)
            )
            products[valid_mask] = np.einsum("ij,ij->i", left_matrix, right_matrix)
        return pa.array(products, mask=~valid_mask)

    return F.arrow_udf(multiply_vectors, T.FloatType())(left, right)  # type: ignore[call-overload]


def explode_list_type(schema: T.StructType) -> T.StructType:
    """Return the schema that `kernels.arrays.explode_lists` gives a table with `schema`."""
    *keys, lists = schema.fields
    assert isinstance(lists.dataType, T.ArrayType) and isinstance(lists.dataType.elementType, T.StructType)
    first_field, *other_fields = lists.dataType.elementType.fields
    return T.StructType([*keys, first_field, T.StructField("rank", T.IntegerType()), *other_fields])
