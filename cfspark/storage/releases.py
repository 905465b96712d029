"""Release records, release identity, and the pointer to the live release."""

from collections.abc import Iterator
from datetime import date
from typing import Any

lazy import pyarrow as pa

from cfspark.config import Config
from cfspark.errors import CfsparkError, InputError
from cfspark.schemas import FORMAT_VERSION
from cfspark.schemas.base import Record, compute_digest
from cfspark.schemas.releases import LastRun, LivePointer, PublishRecord, Release
from cfspark.storage.table_store import TableStore

DIGEST_SECTIONS = {
    "timezone",
    "items",
    "events",
    "model",
    "neighbours",
    "lists",
    "users",
    "friends",
    "placements",
    "variants",
    "variant_salt",
}


def compute_config_digest(config: Config) -> str:
    """Identify the settings that affect results. Defaults are left out, so that adding a key changes no digest."""
    return compute_digest(config.model_dump(include=DIGEST_SECTIONS, exclude_defaults=True))


def dump_config_without_secrets(config: Config) -> dict[str, Any]:
    """Return the explicitly set keys of `config`, except those that may hold credentials."""
    secret_keys: dict[str, Any] = {"spark": True, "tracking": {"uri"}}
    return config.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=secret_keys)


class ReleaseStore:
    """The releases of the root that `store` accesses."""

    def __init__(self, store: TableStore) -> None:
        self.store = store

    def list_releases(self, include_variants: bool = False) -> list[Release]:
        """Return the releases, ordered by the time at which a run last opened them."""
        all_releases = filter(None, map(self.find_release, self.store.list_directory("releases")))
        releases = [release for release in all_releases if include_variants or not release.main_id]
        return sorted(releases, key=lambda release: self.get_last_run(release).time)

    def select_release(self, prefix: str | None = None, day: date | None = None) -> Release:
        """Return a release whose lists are written; by default the live one.

        Args:
            prefix: The release's id, or its beginning, such as a date. Of several matches the live one is returned,
                or else the latest.
            day: The release's date, if there is no `prefix`.

        Raises:
            InputError: No such release is retained.
        """
        if not prefix and not day:
            return self.get_live_release()
        finished = self._list_finished_releases()
        matches = [release for release in finished if release.id.startswith(prefix or str(day))]
        if not matches:
            ids = ", ".join(release.id for release in finished) or "none"
            raise InputError(f"No finished release matches {prefix or day}. The releases are: {ids}.")
        pointer = self.read_live_pointer()
        return next((release for release in matches if pointer and release.id == pointer.release_id), matches[-1])

    def select_release_pair(self, first_prefix: str | None, second_prefix: str | None) -> tuple[Release, Release]:
        """Return two releases to compare, as `select_release` finds them.

        One prefix is compared with the live release, the older of the two first. With none, the live release is
        compared with a newer finished one if there is one, and otherwise with its predecessor.

        Raises:
            InputError: There are no such two releases.
        """
        if first_prefix and second_prefix:
            return self.select_release(first_prefix), self.select_release(second_prefix)
        live = self.get_live_release()
        if first_prefix:
            others = [self.select_release(first_prefix)]
        else:
            newer = [
                release for release in self._list_finished_releases() if release.creation_time > live.creation_time
            ]
            others = [*reversed(newer), *self.iterate_published_releases(self.read_live_pointer())]
        other = next((release for release in others if release.id != live.id), None)
        if not other:
            raise InputError(f"There is no other release to compare with {live.id}.")
        return (other, live) if other.creation_time < live.creation_time else (live, other)

    def _list_finished_releases(self) -> list[Release]:
        return [release for release in self.list_releases() if self.read_stage_json(release.id, "recommend")]

    def find_release(self, release_id: str) -> Release | None:
        """Return the release `release_id`, or None if it does not exist or was dropped.

        Raises:
            InputError: A later version of cfspark wrote the release.
        """
        values = self.store.read_json(f"releases/{release_id}/release")
        if values and values["format"] > FORMAT_VERSION:
            raise InputError(f"Release {release_id} has format version {values['format']}. Upgrade cfspark to read it.")
        return Release.model_validate(values) if values else None

    def find_default_release(self, include_unpublished: bool = False) -> Release | None:
        """Return the release whose settings apply to a command that gives none.

        That is the latest release that is not a backfill and was not rolled back. A refused or staged release qualifies
        only with `include_unpublished`, or if there is no other.
        """
        pointer = self.read_live_pointer()
        latest_unpublished = None
        for release in reversed(self.list_releases()):
            published = self.find_stage_record(release.id, "publish", PublishRecord)
            if (pointer and release.id in pointer.rolled_back_ids) or (published and published.is_backfill):
                continue
            if include_unpublished or not (published and (published.is_refused or published.is_staged)):
                return release
            latest_unpublished = latest_unpublished or release
        return latest_unpublished

    def get_last_run(self, release: Release) -> LastRun:
        """Return when a run last opened `release`, and with which settings."""
        last_run = self.find_stage_record(release.id, "visit", LastRun)
        return last_run or LastRun(time=release.creation_time, config=release.config)

    def find_stage_record[R: Record](self, release_id: str, name: str, record_type: type[R]) -> R | None:
        """Return the record `name` of a release, or None if it has not been written."""
        return self.store.read_record(f"releases/{release_id}/{name}", record_type)

    def read_stage_record[R: Record](self, release_id: str, name: str, record_type: type[R]) -> R:
        """Return the record `name` of a release.

        Raises:
            InputError: The record does not exist.
        """
        if (record := self.find_stage_record(release_id, name, record_type)) is None:
            raise InputError(f"Release {release_id} under {self.store.location} has no {name}.json.")
        return record

    def read_stage_json(self, release_id: str, name: str) -> Any:
        """Return the record `name` of a release as it is stored, or None."""
        return self.store.read_json(f"releases/{release_id}/{name}")

    def write_stage_record(self, release_id: str, name: str, record: Record) -> None:
        """Create or replace the record `name` of a release."""
        self.store.write_record(f"releases/{release_id}/{name}", record)

    def read_live_pointer(self) -> LivePointer | None:
        """Return the row of the `live` table, or None if nothing was ever published."""
        rows = self.store.lookup_rows("live")
        return LivePointer.model_validate(rows[0]) if rows else None

    def iterate_published_releases(self, pointer: LivePointer | None) -> Iterator[Release]:
        """Yield the live release and then its retained predecessors, latest first."""
        release_ids = [pointer.release_id, *pointer.previous_ids] if pointer else []
        return filter(None, map(self.find_release, release_ids))

    def get_live_release(self, pointer: LivePointer | None = None) -> Release:
        """Return the release that `pointer` names; by default the pointer is read from the `live` table.

        Raises:
            InputError: No release is live.
        """
        pointer = pointer or self.read_live_pointer()
        if pointer and (release := self.find_release(pointer.release_id)):
            return release
        if not self.store.file_system.exists(self.store.location):
            raise InputError(f"{self.store.location} does not exist.")
        raise InputError(f"Nothing is live under {self.store.location}. `cfspark run` publishes a release.")

    def set_live_release(self, expected: LivePointer | None, new: LivePointer) -> None:
        """Replace the row of the `live` table in one conditional commit.

        Args:
            expected: The row that was read before the checks ran, or None if no release was live.
            new: The row to store.

        Raises:
            CfsparkError: The stored row is not `expected`. The command can be retried.
        """
        id_list = pa.list_(pa.string())
        schema = pa.schema(
            {"release_id": pa.string(), "previous": id_list, "rolled_back": id_list, "moved_at": pa.float64()}
        )
        row = pa.Table.from_pylist([new.model_dump()], schema)
        self.store.replace_row("live", {"moved_at": expected.update_time} if expected else None, row)
        actual = self.read_live_pointer()
        if not actual or actual.release_id != new.release_id:
            actual_id = actual and actual.release_id
            raise CfsparkError(f"Cannot publish {new.release_id}: another run set the live release to {actual_id}.")
