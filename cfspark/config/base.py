"""The base class, value types and limits of all settings."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic._internal._model_construction import ModelMetaclass

from cfspark.config.overrides import describe_validation_error
from cfspark.errors import InputError

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]

MAX_RANK = 1024
MAX_LIST_LENGTH = 10_000
MAX_AUDIENCE_SIZE = 1_000_000
MAX_EXPLORATION_SLOTS = 100
CANDIDATES_PER_SLOT = 5  # when a blend or a group cap reorders the candidates


class _RaiseInputError(ModelMetaclass):
    """Makes a constructor call raise InputError. Overriding `__init__` would also affect nested validation."""

    def __call__(cls: Any, **settings: Any) -> Any:
        try:
            return super().__call__(**settings)
        except ValidationError as error:
            raise InputError(describe_validation_error(error.errors()[0], list(cls.model_fields))) from None


class ConfigSection(BaseModel, metaclass=_RaiseInputError):
    """An immutable table of the config file. An invalid or unknown setting raises InputError."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    def copy_with(self, **changes: Any) -> Self:
        """Return a validated copy in which the settings named in `changes` are replaced."""
        return type(self)(**self.model_dump(exclude_unset=True) | changes)
