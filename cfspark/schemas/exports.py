"""`manifest.json` of an export."""

import datetime
from typing import Any

from cfspark.schemas import FORMAT_VERSION
from cfspark.schemas.base import Record, declare_key
from cfspark.schemas.export_files import ExportedFile
from cfspark.schemas.models import FactorRecord, PlacementsRecord, RankingRecord, TreeEnsembleRecord


class Manifest(Record):
    """What a directory of plain files holds. Only `cfspark export` sets the fields from `timezone` on."""

    release_id: str = declare_key("release_id")
    day: datetime.date = declare_key("date")
    format_version: int = declare_key("format", default=FORMAT_VERSION)
    file_format: str = declare_key("file_format")
    tables: list[str] = declare_key("tables")
    files: dict[str, list[ExportedFile]] = declare_key("files", default={})  # the data files in each table's directory
    timezone: str = declare_key("timezone", default="UTC")
    events: dict[str, Any] | None = declare_key("events", default=None)
    lists: dict[str, Any] | None = declare_key("lists", default=None)
    placements: dict[str, dict[str, Any]] = declare_key("placements", default={})  # the keys that each one sets
    placement_record: PlacementsRecord | None = declare_key("placement_inputs", default=None)
    user_attributes: list[str] = declare_key("user_attributes", default=[])  # the columns
    model: FactorRecord | None = declare_key("model", default=None)
    ranking: RankingRecord | None = declare_key("ranking", default=None)
    ranker: TreeEnsembleRecord | None = declare_key("ranker", default=None)

    def get_model_records(self) -> dict[str, Record]:
        """Return the records that a `Recommender` takes."""
        records = {
            "factors": self.model,
            "ranking": self.ranking,
            "ranker": self.ranker,
            "placements": self.placement_record,
        }
        return {name: record for name, record in records.items() if record is not None}
