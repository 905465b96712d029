"""The interface of models that are fitted to a `Dataset`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from pyspark.sql import DataFrame

from cfspark.data.dataset import Dataset
from cfspark.schemas.base import Record


@dataclass(frozen=True)
class FittedModel:
    """Named tables and JSON records, which are stored, exported and passed to a `Recommender` under those names."""

    tables: Mapping[str, DataFrame] = field(default_factory=dict)
    records: Mapping[str, Record] = field(default_factory=dict)
    cleanups: tuple[Callable[[], object], ...] = field(default=(), repr=False)

    def __or__(self, other: FittedModel) -> FittedModel:
        """Return the union of two models. `other` wins where both have a name."""
        tables, records = {**self.tables, **other.tables}, {**self.records, **other.records}
        return FittedModel(tables, records, self.cleanups + other.cleanups)

    def unpersist(self) -> None:
        """Free the cached tables. Reading them afterwards fits the model again."""
        for cleanup in self.cleanups:
            cleanup()


class Estimator(Protocol):
    def fit(self, dataset: Dataset, parent: FittedModel | None) -> FittedModel:
        """Fit a model to `dataset`. `parent` is an earlier model, from which the estimator may start."""
