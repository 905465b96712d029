"""`ALS` and `ALSModel`, with the interface and the parameter semantics of `pyspark.ml.recommendation`.

Ids may also be strings or 64-bit integers. The default seed is 0. The storage levels, `blockSize` and
`checkpointInterval` are accepted and have no effect, and the block counts apply only if they are set explicitly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from pyspark.ml import Estimator, Model
from pyspark.ml.recommendation import _ALSModelParams, _ALSParams
from pyspark.ml.util import (
    DefaultParamsReadable,
    DefaultParamsReader,
    DefaultParamsWritable,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark import config
from cfspark.data.columns import compute_dot_product
from cfspark.engine.partitioning import SizeEstimate
from cfspark.errors import InputError
from cfspark.inference import select_top_by_dot_product
from cfspark.models.factors import factorise


class _Side(NamedTuple):
    """The users or the items of a model."""

    column_name: str
    factors: DataFrame
    row_count: int


def _add_setters(cls: Any) -> Any:
    """Add a setter such as `setRank` to `cls` for each of its params."""

    def create_setter(name: str) -> Callable[..., Any]:
        return lambda self, value: self._set(**{name: value})

    for param in cls().params:
        setattr(cls, f"set{param.name[0].upper()}{param.name[1:]}", create_setter(param.name))
    return cls


def _cast_id_column(dataset: DataFrame, name: str) -> Column:
    """Return column `name`, cast to int if its type is fractional; MLlib accepts integers of any numeric type."""
    ids = F.col(name)
    if not isinstance(dataset.select(ids).schema[0].dataType, T.FractionalType):
        return ids
    integer_ids = ids.try_cast("int")
    message = F.format_string("Column %s contains %s, which is not a 32-bit integer.", F.lit(name), ids.cast("string"))
    return F.when(integer_ids == ids, integer_ids).otherwise(F.raise_error(message))


@_add_setters
class ALSModel(Model, _ALSModelParams, MLWritable, MLReadable["ALSModel"]):
    """A model that `ALS` has fitted, or that `ALSModel.load` has read from a cfspark or an MLlib save.

    Args:
        userFactors: The columns (id, features).
        itemFactors: The columns (id, features).
        rank: The length of each `features` array.
        user_count: The number of rows of `userFactors`, from which the number of tasks is chosen.
        item_count: The same for `itemFactors`.
    """

    def __init__(
        self, userFactors: Any = None, itemFactors: Any = None, rank: int = 0, user_count: int = 0, item_count: int = 0
    ) -> None:
        super().__init__()
        self._setDefault(userCol="user", itemCol="item", coldStartStrategy="nan")
        self.userFactors: DataFrame = userFactors
        self.itemFactors: DataFrame = itemFactors
        self.rank = rank
        self._user_count = user_count
        self._item_count = item_count

    def recommendForAllUsers(self, numItems: int) -> DataFrame:
        """Return each user with an array `recommendations` of the top `numItems` (item, rating) structs."""
        return self._select_top_n(self._users, self._items, numItems)

    def recommendForAllItems(self, numUsers: int) -> DataFrame:
        """Return each item with an array `recommendations` of the top `numUsers` (user, rating) structs."""
        return self._select_top_n(self._items, self._users, numUsers)

    def recommendForUserSubset(self, dataset: DataFrame, numItems: int) -> DataFrame:
        """Return the rows of `recommendForAllUsers` for the users in column `userCol` of `dataset`."""
        return self._select_top_n(self._users, self._items, numItems, dataset)

    def recommendForItemSubset(self, dataset: DataFrame, numUsers: int) -> DataFrame:
        """Return the rows of `recommendForAllItems` for the items in column `itemCol` of `dataset`."""
        return self._select_top_n(self._items, self._users, numUsers, dataset)

    def write(self) -> MLWriter:
        return _ModelWriter(self)

    @classmethod
    def read(cls) -> MLReader[ALSModel]:
        return _ModelReader()

    @property
    def _users(self) -> _Side:
        return _Side(self.getUserCol(), self.userFactors, self._user_count)

    @property
    def _items(self) -> _Side:
        return _Side(self.getItemCol(), self.itemFactors, self._item_count)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        strategy = self.getColdStartStrategy().lower()
        if strategy not in ("nan", "drop"):
            raise InputError(f"coldStartStrategy must be 'nan' or 'drop', not {strategy!r}.")
        id_columns = [f"{self.uid}_user_id", f"{self.uid}_item_id"]
        vector_columns = [f"{self.uid}_user_features", f"{self.uid}_item_features"]
        rows = dataset
        for side, id_column, vector_column in zip((self._users, self._items), id_columns, vector_columns, strict=True):
            condition = _cast_id_column(dataset, side.column_name) == F.col(id_column)
            rows = rows.join(side.factors.toDF(id_column, vector_column), condition, "left")
        if strategy == "drop":
            rows = rows.dropna(subset=vector_columns)
        prediction = F.coalesce(compute_dot_product(*map(F.col, vector_columns)), F.lit(float("nan")).cast("float"))
        return rows.withColumn(self.getPredictionCol(), prediction).drop(*id_columns, *vector_columns)

    def _select_top_n(self, queries: _Side, candidates: _Side, n: int, subset: DataFrame | None = None) -> DataFrame:
        query_factors = queries.factors
        if subset is not None:
            subset_ids = subset.select(_cast_id_column(subset, queries.column_name).alias("id"))
            query_factors = query_factors.join(subset_ids, "id", "semi")
        size = SizeEstimate(0, queries.row_count, candidates.row_count)
        lists = select_top_by_dot_product(query_factors, candidates.factors, self.rank, n, size, config.Compute())
        lists = lists.toDF("query", "entries")
        entries = F.arrays_zip(
            F.col("entries.item").alias(candidates.column_name), F.col("entries.score").alias("rating")
        )
        return lists.select(F.col("query").alias(queries.column_name), entries.alias("recommendations"))


@_add_setters
class ALS(Estimator[ALSModel], _ALSParams, DefaultParamsWritable, DefaultParamsReadable["ALS"]):
    """An estimator that trains an `ALSModel` with `cfspark.factorise`.

    Args:
        **params: Any params of `pyspark.ml.recommendation.ALS`.
    """

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(seed=0)
        self.setParams(**params)

    def setParams(self, **params: Any) -> ALS:
        """Set the named `params`, and return this estimator."""
        return self._set(**params)

    def setNumBlocks(self, value: int) -> ALS:
        """Set both `numUserBlocks` and `numItemBlocks` to `value`, and return this estimator."""
        return self._set(numUserBlocks=value, numItemBlocks=value)

    def _fit(self, dataset: DataFrame) -> ALSModel:
        settings = config.Model(
            rank=self.getRank(),
            alpha=self.getAlpha(),
            reg=self.getRegParam(),
            nu=1,
            iterations=self.getMaxIter(),
            tolerance=0,
            biases=False,
            nonnegative=self.getNonnegative(),
            seed=self.getSeed() or 0,
        )
        block_params = (self.numUserBlocks, self.numItemBlocks)
        block_counts = [self.getOrDefault(param) for param in block_params if self.isSet(param)]
        pairs = dataset.select(
            _cast_id_column(dataset, self.getUserCol()),
            _cast_id_column(dataset, self.getItemCol()),
            F.col(self.getRatingCol()) if self.getRatingCol() else F.lit(1),
        )
        factors = factorise(
            pairs.toDF("user", "item", "value"),
            settings,
            ratings=not self.getImplicitPrefs(),
            compute=config.Compute(blocks=max(block_counts, default=None)),
        )
        model = ALSModel(
            userFactors=factors.users.toDF("id", "features"),
            itemFactors=factors.items.toDF("id", "features"),
            rank=self.getRank(),
            user_count=factors.fit.stats.user_count,
            item_count=factors.fit.stats.item_count,
        )
        return self._copyValues(model._resetUid(self.uid))


class _ModelWriter(MLWriter):
    def __init__(self, model: ALSModel) -> None:
        super().__init__()
        self._model = model

    def saveImpl(self, path: str) -> None:
        DefaultParamsWriter.saveMetadata(self._model, path, self.sparkSession, {"rank": self._model.rank})
        self._model.userFactors.write.parquet(f"{path}/userFactors")
        self._model.itemFactors.write.parquet(f"{path}/itemFactors")


class _ModelReader(MLReader[ALSModel]):
    """Also reads a model that MLlib saved, which has the same layout."""

    def load(self, path: str) -> ALSModel:
        metadata = DefaultParamsReader.loadMetadata(path, self.sparkSession)
        users, items = (self.sparkSession.read.parquet(f"{path}/{side}Factors") for side in ("user", "item"))
        model = ALSModel(users, items, metadata["rank"], users.count(), items.count())
        model._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(model, metadata)
        return model
