"""The arms of a release: its control and its A/B variants."""

from dataclasses import dataclass

from pyspark.sql import Column

from cfspark.config import Config
from cfspark.config.variants import CONTROL
from cfspark.data.assignment import build_variant_column
from cfspark.pipeline.reuse import OUTPUT_LIST_KEYS
from cfspark.schemas.releases import Release
from cfspark.storage.releases import ReleaseStore, compute_config_digest, dump_config_without_secrets


@dataclass(frozen=True)
class Arm:
    """The settings and models that one group of users gets.

    Attributes:
        name: A variant's name, or `control`.
        config: The arm's settings.
        release: The release whose interactions and models the arm uses: the main one, or else `ID.NAME`.
        main_release: The release that holds the lists of all arms.
    """

    name: str
    config: Config
    release: Release
    main_release: Release

    @property
    def user_filter(self) -> Column | None:
        """The condition on the column `user` that selects the arm's users, or None if it has all."""
        allocation = self.main_release.variant_buckets
        return build_variant_column(allocation, self.config.variant_salt) == self.name if allocation else None


def list_arms(releases: ReleaseStore, release: Release, config: Config) -> list[Arm]:
    """Return the control of `release`, and then its variants. `config` holds the release's settings."""
    arms = [Arm(CONTROL, config, release, release)]
    for name in release.variant_buckets:
        variant_config = config.resolve_variant(name)
        model_release = release
        if _dump_model_settings(variant_config) != _dump_model_settings(config):
            parent = releases.find_release(f"{release.parent_id}.{name}")
            model_release = release.copy_with(
                id=f"{release.id}.{name}",
                main_id=release.id,
                parent_id=parent.id if parent else release.parent_id,
                config=dump_config_without_secrets(variant_config),
                config_digest=compute_config_digest(variant_config),
                variant_buckets={},
            )
        arms.append(Arm(name, variant_config, model_release, release))
    return arms


def _dump_model_settings(config: Config) -> dict[str, object]:
    return config.model_dump(exclude={"variants": True, "placements": True, "lists": OUTPUT_LIST_KEYS})
