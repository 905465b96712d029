"""Reuse of a stage that another release has run with the same inputs and settings."""

from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Config
from cfspark.pipeline.stored_model import load_model, save_model
from cfspark.schemas.base import compute_digest
from cfspark.schemas.models import NeighboursRecord, TrainRecord
from cfspark.schemas.releases import IngestRecord, Release, StageRecord
from cfspark.storage.releases import DIGEST_SECTIONS, ReleaseStore
from cfspark.storage.table_store import TableStore

# The `[lists]` keys that the factors and the ranker depend on. The others are rules, which apply after training.
TRAINING_LIST_KEYS = {"exclude", "ranking", "blend", "ranker_refit_days", "ranker_max_events"}
# The `[lists]` keys that only the recommend stage reads.
OUTPUT_LIST_KEYS = {
    "n",
    "max_per_group",
    "explain",
    "popularity_discount",
    "groups",
    "max_item_age_days",
    "distinct_from",
    "explore",
}


def compute_input_digest(store: TableStore, release: Release, config: Config, stage: str) -> str | None:
    """Identify what `stage` reads, or return None if the stage cannot be reused. Its earlier stages have finished."""
    included_keys: dict[str, Any] = {"timezone": True, "events": True}
    excluded_keys: dict[str, Any] = {}
    catalogue_digest: object = release.item_files_digest
    if stage == "train":
        included_keys |= {"model": True, "lists": TRAINING_LIST_KEYS}
        has_attributes = config.items and config.items.attributes
        catalogue_digest = _compute_checksum(store.read_table("catalogue", release.id)) if has_attributes else None
        if config.friends or config.has_user_attributes:
            included_keys |= {"users": True, "friends": True}
            catalogue_digest = [catalogue_digest, release.item_files_digest]
    elif stage in ("ingest", "neighbours"):
        included_keys = dict.fromkeys(DIGEST_SECTIONS - {"model", "placements", "variants", "variant_salt"}, True)
        if stage == "ingest":
            del included_keys["neighbours"]
        excluded_keys = {"lists": OUTPUT_LIST_KEYS}
    else:
        return None
    settings = config.model_dump(include=included_keys, exclude=excluded_keys, exclude_defaults=True)
    settings = {key: value for key, value in settings.items() if value}
    # A model that was trained before an erasure must not outlive the releases of that time.
    return compute_digest([release.day, release.load_ids, store.get_version("erased"), settings, catalogue_digest])


def find_reusable_release(store: TableStore, stage: str, input_digest: str | None) -> str | None:
    """Return the id of the latest release whose `stage` finished with `input_digest`, if there is one."""
    releases = ReleaseStore(store)
    for release in reversed(releases.list_releases(include_variants=True) if input_digest else []):
        record = releases.find_stage_record(release.id, stage, StageRecord)
        if record and record.input_digest == input_digest:
            return release.id
    return None


def copy_stage(store: TableStore, stage: str, source_id: str, target_id: str) -> StageRecord:
    """Copy the tables and records of a finished stage to another release, and return the stage's record."""
    releases = ReleaseStore(store)
    record: StageRecord
    if stage == "train":
        record = releases.read_stage_record(source_id, stage, TrainRecord)
        save_model(store, target_id, load_model(store, source_id), record.warm_start_id)
    elif stage == "neighbours":
        record = releases.read_stage_record(source_id, stage, NeighboursRecord)
        # The recommend stage adds the rows without support.
        store.replace_release_rows(stage, target_id, store.read_table(stage, source_id).where("support > 0"))
    else:
        record = releases.read_stage_record(source_id, stage, IngestRecord)
        for table in filter(
            store.has_table, ("interactions", "catalogue", "user_markets", "user_attributes", "friends")
        ):
            store.replace_release_rows(table, target_id, store.read_table(table, source_id))
    return record.copy_with(reused_from=record.reused_from or source_id)


def _compute_checksum(catalogue: DataFrame) -> int:
    """The item file also holds availability, which changes daily and does not affect training."""
    return catalogue.select(F.bit_xor(F.xxhash64("item", F.array_sort("attributes")))).collect()[0][0]
