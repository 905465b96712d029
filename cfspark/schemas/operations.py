"""The records in `erasure/` and `lease/`."""

from cfspark.schemas.base import Record, declare_key


class ErasureKey(Record):
    """`erasure/key.json`. `key` is None if the key comes from the environment; `key_digest` verifies it."""

    key: str | None = declare_key("key")
    key_digest: str = declare_key("check")


class PurgeRecord(Record):
    """`erasure/purge.json`. It is absent while an erasure is unfinished."""

    start_time: float = declare_key("started")
    finish_time: float = declare_key("finished")


class FormerIdSuffixes(Record):
    """`erasure/former_id_suffixes.json`: decimal suffixes, such as `.00`, that user ids had in format 1."""

    suffixes: list[str] = declare_key("suffixes")


class LeaseRecord(Record):
    """`lease/NAME/GENERATION.json` on a remote store. A released lease has `expiry_time` 0."""

    holder: str = declare_key("holder")
    expiry_time: float = declare_key("expires")
