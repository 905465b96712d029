"""A nightly recommender for Spark. The imports are lazy, so the command line and `Reader` start without Spark."""

lazy from cfspark.config import Compute, Config, Evaluation, Events, Knn, Lists, Model, Neighbours, Sweep
lazy from cfspark.config.placements import Placement
lazy from cfspark.data.dataset import preferences, strengths
lazy from cfspark.errors import InputError, ReleaseRefused
lazy from cfspark.evaluation.evaluator import evaluate
lazy from cfspark.evaluation.search import sweep
lazy from cfspark.inference import recommend, similar
lazy from cfspark.models.factor_model import Factors
lazy from cfspark.models.factors import factorise, fold_in_items, fold_in_users
lazy from cfspark.models.item_attributes import cold_item_factors
lazy from cfspark.models.neighbours import item_neighbours
lazy from cfspark.models.ratings import predict, predict_by_neighbours
lazy from cfspark.reader import Reader
lazy from cfspark.training import Models, fit_models

__all__ = [
    "Compute",
    "Config",
    "Evaluation",
    "Events",
    "Factors",
    "InputError",
    "Knn",
    "Lists",
    "Model",
    "Models",
    "Neighbours",
    "Placement",
    "Reader",
    "ReleaseRefused",
    "Sweep",
    "cold_item_factors",
    "evaluate",
    "factorise",
    "fit_models",
    "fold_in_items",
    "fold_in_users",
    "item_neighbours",
    "predict",
    "predict_by_neighbours",
    "preferences",
    "recommend",
    "similar",
    "strengths",
    "sweep",
]
