"""Running all checks on a release."""

from datetime import date, timedelta

import numpy as np
import pandas as pd

from cfspark.config import Checks, build_config
from cfspark.pipeline import checks
from cfspark.pipeline.checks import ReleaseSample
from cfspark.pipeline.comparison import compare_lists, compute_group_exposure
from cfspark.pipeline.placement_checks import check_release_lists
from cfspark.pipeline.sampling import ReleaseSampler
from cfspark.pipeline.volumes import assess_volumes
from cfspark.schemas.models import GramsRecord, TrainRecord
from cfspark.schemas.releases import CheckResult, IngestRecord, LivePointer, PublishRecord, Release
from cfspark.storage.ledger import read_ledger
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore

UNPERSONALISED_RANKINGS = "trending", "popularity"


def get_baseline_day(store: TableStore, release: Release) -> date | None:
    """Return the latest day whose volume was accepted before `release`."""
    published = ReleaseStore(store).find_stage_record(release.parent_id or "-", "publish", PublishRecord)
    return published.baseline_day if published else None


def validate_release(
    store: TableStore,
    release: Release,
    pointer: LivePointer | None,
    limits: Checks,
    override_reason: str | None,
) -> PublishRecord:
    """Run all checks on a release whose tables are written.

    Args:
        store: The root.
        release: The release to check.
        pointer: Names the releases to compare with. Without it, only the invariants can fail.
        limits: The thresholds.
        override_reason: The reason for publishing in spite of failed checks, if any.

    Returns:
        The record, without its `is_backfill`, `is_staged` and `seconds`.
    """
    releases = ReleaseStore(store)
    config = build_config(release.config)
    ingested = releases.read_stage_record(release.id, "ingest", IngestRecord)
    sampler = ReleaseSampler(store, release)
    sample = sampler.sample_release(release)
    pairs = sampler.sample_rows("interactions", release, "hidden")
    grams = releases.read_stage_record(release.id, "grams", GramsRecord)
    model_values = releases.read_stage_record(release.id, "train", TrainRecord).loss, grams.users, grams.items
    is_model_finite = all(np.isfinite(values).all() for values in model_values)
    results = check_release_lists(sampler, release, config, pairs, is_model_finite)

    exposure = checks.compute_exposure(sample, config.lists.n)
    latest_day = release.day if release.is_complete_day else release.day - timedelta(1)
    baseline_day = get_baseline_day(store, release)
    volume = assess_volumes(ingested.source_volumes, latest_day, baseline_day, limits.min_volume)
    if pointer:
        results.append(volume.result)
        live_ranking = sampler.sample_release(releases.get_live_release(pointer)).ranking
        # A validated change of ranking may concentrate the lists, and best sellers are the same for all users.
        if sample.ranking in UNPERSONALISED_RANKINGS or sample.ranking != live_ranking:
            results.append(checks.skip_check("concentration", f"the ranking is {sample.ranking}, after {live_ranking}"))
        else:
            previous = releases.read_stage_record(pointer.release_id, "publish", PublishRecord).concentration
            results.append(checks.check_concentration(sample, exposure.concentration, previous, config.lists.n, limits))
        results += _compare_with_published(sampler, release, sample, pairs, pointer, limits)
    else:
        names = "volume", "concentration", *checks.COMPARISON_CHECKS
        results += [checks.skip_check(name, "there is no live release to compare with") for name in names]
    return PublishRecord(
        checks=results,
        override_reason=override_reason,
        is_backfill=False,
        changes=compare_lists(sampler, releases.get_live_release(pointer), release) if pointer else None,
        group_exposure=compute_group_exposure(sample),
        concentration=exposure.concentration,
        coverage=exposure.coverage,
        fallback_fraction=exposure.fallback_fraction,
        baseline_day=latest_day if volume.is_week_normal or override_reason or not pointer else baseline_day,
        seconds=0,
    )


def _compare_with_published(
    sampler: ReleaseSampler,
    release: Release,
    sample: ReleaseSample,
    pairs: pd.DataFrame,
    pointer: LivePointer,
    limits: Checks,
) -> list[CheckResult]:
    """Compare with the live release, or, if that fails and its events have been corrected, with one before them."""

    def compare_with(earlier_release: Release) -> list[CheckResult]:
        earlier_sample = sampler.sample_release(earlier_release)
        items_known_as_users = sampler.find_items_known_as_users(release, earlier_release)
        return checks.compare_releases(sample, pairs, earlier_sample, items_known_as_users, limits)

    live, *predecessors = ReleaseStore(sampler.store).iterate_published_releases(pointer)
    results = compare_with(live)
    if all(result.passed for result in results):
        return results
    new_loads = read_ledger(sampler.store).select_loads(set(release.load_ids) - set(live.load_ids)).loads
    corrected_ids = {load_id for load in new_loads for load_id in load.withdrawn_load_ids} & set(live.load_ids)
    if not corrected_ids:
        return results
    for predecessor in predecessors:
        if corrected_ids.isdisjoint(predecessor.load_ids):
            return compare_with(predecessor)
    if pointer.previous_ids:
        return results
    return [
        checks.skip_check(name, "the events of the only earlier release were corrected")
        for name in checks.COMPARISON_CHECKS
    ]
