"""The factorisation and the item neighbours as `Estimator`s."""

from dataclasses import dataclass
from functools import partial

from pyspark.sql import DataFrame

from cfspark.config import Config
from cfspark.data.dataset import Dataset, preferences
from cfspark.data.markets import build_for_each_market
from cfspark.factorisation.fitting import ProgressCallback
from cfspark.factorisation.records import build_factor_record, build_training_record, restore_summary
from cfspark.models.base import FittedModel
from cfspark.models.factor_model import Factors
from cfspark.models.factors import factorise
from cfspark.models.neighbours import item_neighbours
from cfspark.models.temporal import TemporalBiases
from cfspark.schemas.models import FactorRecord, TemporalRecord, TrainingRecord, find_record, get_record


@dataclass(frozen=True)
class FactorEstimator:
    """Fits `user_factors` and `item_factors`, starting from the parent's item factors if it has any."""

    config: Config
    progress: ProgressCallback | None = None

    def fit(self, dataset: Dataset, parent: FittedModel | None) -> FittedModel:
        config = self.config
        pairs = preferences(dataset.interactions)
        factors = factorise(
            pairs.withColumnRenamed("last_event_time", "time") if config.ratings else pairs,
            config.model,
            ratings=config.ratings,
            start=parent.tables.get("item_factors") if parent else None,
            compute=config.compute,
            progress=self.progress,
            **dataset.side_information._asdict(),
        )
        return convert_factors(factors)


@dataclass(frozen=True)
class NeighbourEstimator:
    """Fits `neighbours`, for each market if there are any. Only eligible items are neighbours."""

    config: Config

    def fit(self, dataset: Dataset, parent: FittedModel | None) -> FittedModel:
        build_rows = partial(self._find_neighbours, dataset)
        return FittedModel({"neighbours": build_for_each_market(dataset.catalogue, dataset.markets, build_rows)})

    def _find_neighbours(self, dataset: Dataset, catalogue: DataFrame) -> DataFrame:
        return item_neighbours(
            preferences(dataset.interactions),
            self.config.neighbours,
            ratings=self.config.ratings,
            targets=None if catalogue.where("not eligible").isEmpty() else catalogue.where("eligible"),
            compute=self.config.compute,
        )


def convert_factors(factors: Factors) -> FittedModel:
    """Return `factors` as the tables `user_factors` and `item_factors`, any optional ones, and their records."""
    tables = {"user_factors": factors.users, "item_factors": factors.items}
    records = {"factors": build_factor_record(factors.fit), "training": build_training_record(factors.fit)}
    if factors.user_attributes is not None:
        tables["user_attribute_factors"] = factors.user_attributes
    if factors.temporal_record:
        records["temporal"] = factors.temporal_record
    if biases := factors.temporal_biases:
        tables |= {"item_period_biases": biases.item_biases, "user_drifts": biases.user_drifts}
    return FittedModel(tables, records, (factors.unpersist,))


def get_factors(model: FittedModel) -> Factors:
    """Return the `Factors` of a `model` that includes the result of `convert_factors`."""
    summary = restore_summary(get_record(model.records, FactorRecord), get_record(model.records, TrainingRecord))
    tables, record, biases = model.tables, find_record(model.records, TemporalRecord), None
    if record and record.is_used:
        biases = TemporalBiases(record, tables["item_period_biases"], tables["user_drifts"])
    attributes = tables.get("user_attribute_factors")
    return Factors(tables["user_factors"], tables["item_factors"], summary, attributes, biases, record)
