"""The base class of stored JSON records."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field


def declare_key(key: str, **options: Any) -> Any:
    """Declare a `Record` field that is stored under the JSON key `key`. `options` are those of pydantic's `Field`."""
    return Field(validation_alias=key, serialization_alias=key, **options)


class Record(BaseModel):
    """An immutable JSON object. Every field declares its key, so renaming a field cannot change a stored file."""

    model_config = ConfigDict(
        frozen=True, validate_by_name=True, serialize_by_alias=True, ser_json_inf_nan="constants", defer_build=True
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        for name, field in cls.model_fields.items():
            if not field.serialization_alias:
                raise TypeError(f"{cls.__name__}.{name} must be declared with declare_key.")

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy in which the fields named in `changes` are replaced."""
        return self.model_copy(update=changes)


def compute_digest(value: Any) -> str:
    """Return 12 hexadecimal digits that identify a JSON-serialisable `value`, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]
