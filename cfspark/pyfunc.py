"""An export as an MLflow model.

`predict` takes a column `user`, `item`, `items` or `group`, and returns a list for each row. Its parameters are `n`,
`placement` and `market`.
"""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
lazy import mlflow.pyfunc
lazy from mlflow.models import ModelSignature
lazy from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

from cfspark.config.placements import get_placement
from cfspark.errors import InputError
from cfspark.reader import Reader
from cfspark.serving.tables import Row
from cfspark.storage.export_reader import read_manifest
lazy from cfspark.tracking import prepare_environment

INPUT_COLUMNS = "user", "item", "items", "group"
READER_REQUIREMENTS = "numba", "numpy", "pandas", "pyarrow", "pydantic", "scipy", "threadpoolctl"


def save_model(export: str | Path, destination: str | Path) -> None:
    """Write a self-contained MLflow model: a copy of the export and of cfspark's code, and no pickle.

    Args:
        export: The destination of `cfspark export --format parquet`.
        destination: A directory that is empty or does not exist.

    Raises:
        InputError: If `export` holds no such export.
    """
    read_manifest(export)
    prepare_environment()
    # Ids may be integers or text, and `items` has several forms.
    inputs = Schema([ColSpec(AnyType(), name, required=False) for name in INPUT_COLUMNS])
    # A parameter cannot default to null, so 0 and "" select the reader's defaults.
    params = [ParamSpec("n", "long", 0), ParamSpec("placement", "string", ""), ParamSpec("market", "string", "")]
    mlflow.pyfunc.save_model(
        str(destination),
        loader_module=__name__,
        data_path=str(export),
        code_paths=[str(Path(__file__).parent)],
        pip_requirements=[f"{name}=={version(name)}" for name in READER_REQUIREMENTS],
        signature=ModelSignature(inputs, Schema([ColSpec(AnyType())]), ParamSchema(params)),
        input_example=pd.DataFrame({"user": ["new-user"]}),
    )


class _ReaderModel:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[list[Row]]:
        columns = [column for column in INPUT_COLUMNS if column in model_input]
        if not columns:
            raise InputError(f"The input needs one of the columns {', '.join(INPUT_COLUMNS)}.")
        # A serving layer may add the signature's other columns, filled with nulls.
        column = next((name for name in columns if pd.Series(model_input[name]).notna().any()), columns[0])
        options = {name: value for name, value in (params or {}).items() if value}
        return [self._find_rows(column, value, options) for value in model_input[column]]

    def _find_rows(self, column: str, value: Any, options: dict[str, Any]) -> list[Row]:
        reader = self._reader
        if column == "user":
            return reader.recommend(value, **options)
        if column == "group":
            return reader.recommend(group=None if pd.isna(value) else str(value), **options)
        if column == "items":
            return reader.recommend_from(value, **options)
        if get_placement(reader.placements, options.get("placement")).kind == "audience":
            return reader.get_audience(value, **options)
        return reader.similar(value, **options)


def _load_pyfunc(path: str) -> _ReaderModel:
    return _ReaderModel(Reader(path))
