"""One function for each command. The imports are lazy, so that the commands that only read start quickly."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from math import ceil
from pathlib import Path

from cfspark.cli.arguments import STAGE_COMMANDS
from cfspark.cli.demo import DEMO_ITEM, DEMO_PLACEMENT_KEYS, DEMO_USER
from cfspark.cli.invocation import Invocation, open_invocation
from cfspark.config import build_config
from cfspark.config.overrides import parse_overrides
from cfspark.errors import InputError, ReleaseRefused
from cfspark.reporting.diff import format_diff, format_user_diff
from cfspark.reporting.samples import build_item_sample, build_placement_sample, build_user_sample
from cfspark.reporting.status import (
    format_root_status,
    format_summary,
    get_release_state,
    get_release_status,
    get_root_status,
)
from cfspark.reporting.text import format_table
from cfspark.schemas.releases import Release
from cfspark.storage.item_search import search_items
from cfspark.storage.lease import lock_root
from cfspark.storage.releases import ReleaseStore, compute_config_digest
lazy from cfspark.cli.doctor import check_installation
lazy from cfspark.engine.session import get_delta_jars
lazy from cfspark.ingest.config_generation import generate_config
lazy from cfspark.ingest.retraction import retract_path
lazy from cfspark.ingest.user_ids import read_user_ids
lazy from cfspark.packing.archive import pack_environment
lazy from cfspark.pipeline import experiments, outputs
lazy from cfspark.pipeline.announcement import announce_release
lazy from cfspark.pipeline.comparison import compare_lists
lazy from cfspark.pipeline.live_evaluation import run_live_evaluation
lazy from cfspark.pipeline.publishing import roll_back_release
lazy from cfspark.pipeline.runner import Pipeline, RunOptions
lazy from cfspark.pipeline.sampling import ReleaseSampler
lazy from cfspark.reporting.evaluation import format_evaluation
lazy from cfspark.reporting.html import render_report
lazy from cfspark.storage.erasure import erase_users
lazy from cfspark.storage.maintenance import maintain_root

MAX_OTHER_MATCHES = 10


def execute_command(options: Namespace) -> None:
    """Run the command that `options` describes, and print its result."""
    if options.command == "jars":
        _print_output(",".join(map(str, get_delta_jars())))
        return
    if options.command == "pack":
        _print_output(f"Wrote {options.output}: {pack_environment(options.output) / 1e6:,.0f} MB")
        return
    with open_invocation(options) as invocation:
        _print_output(COMMANDS[options.command](invocation))


def _print_output(text: str) -> None:
    """A reader that closes the pipe early, such as `head`, does not make the command fail."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit


def _lock_existing_root(invocation: Invocation) -> AbstractContextManager[None]:
    if not invocation.store.has_table("events"):
        raise InputError(f"There are no events under {invocation.store.location}.")
    return lock_root(invocation.store, invocation.options.wait)


def _summarise_release(invocation: Invocation, release: Release) -> str:
    return format_summary(get_release_status(ReleaseStore(invocation.store), release))


def _run_pipeline(invocation: Invocation, command: str) -> Release:
    options, releases = invocation.options, ReleaseStore(invocation.store)
    release = releases.select_release(options.release) if getattr(options, "release", None) else None
    if release and compute_config_digest(build_config(release.config)) != compute_config_digest(invocation.config):
        raise InputError(f"{release.id} was built with other settings. Leave out --config and --set.")
    run_options = RunOptions(
        getattr(options, "force", None), getattr(options, "no_publish", False), release, options.wait
    )
    pipeline = Pipeline(
        invocation.config, invocation.run_date, invocation.store, invocation.tracker, invocation.default_config
    )
    try:
        return pipeline.run_command(command, run_options)
    except ReleaseRefused:
        _print_output(_summarise_release(invocation, release or releases.list_releases()[-1]))
        raise


def _run_stage(invocation: Invocation) -> str:
    return _summarise_release(invocation, _run_pipeline(invocation, invocation.options.command))


def _run_demo(invocation: Invocation) -> str:
    release = _run_pipeline(invocation, "run")
    store = invocation.store
    sections = [
        _summarise_release(invocation, release),
        f"Household {DEMO_USER}\n{format_table(build_user_sample(store, release.id, DEMO_USER).rows)}",
        format_table(build_item_sample(store, release.id, DEMO_ITEM, limit=5)),
    ]
    for name, key in DEMO_PLACEMENT_KEYS.items():
        if name in invocation.config.placements:
            sections.append(f"Placement {name}\n{format_table(build_placement_sample(store, release, name, key))}")
    return "\n\n".join(sections)


def _write_config(invocation: Invocation) -> str:
    path = Path(invocation.options.output)
    if path.exists():
        raise InputError(f"{path} exists. Choose another file with --output.")
    path.write_text(generate_config(invocation.store.spark, invocation.config), "utf-8")
    return f"Wrote {path}. Next: cfspark run --config {path}"


def _select_release(invocation: Invocation) -> Release:
    return ReleaseStore(invocation.store).select_release(invocation.options.release, invocation.options.date)


def _show_list(invocation: Invocation) -> str:
    store, options, release = invocation.store, invocation.options, _select_release(invocation)
    lines = [f"Release {release.id} ({get_release_state(get_release_status(ReleaseStore(store), release))})"]
    if options.id is None and (options.is_item or not options.placement):
        raise InputError("Give a USER, an item with --item, or --placement NAME.")
    key, other_matches = options.id, list[tuple[str, str]]()
    if options.is_item:
        (key, _), *other_matches = search_items(store, release.id, options.id)
    if options.placement:
        lines.append(format_table(build_placement_sample(store, release, options.placement, key, options.market)))
    elif options.is_item:
        lines.append(format_table(build_item_sample(store, release.id, key, market=options.market)))
    else:
        sample = build_user_sample(store, release.id, key, market=options.market)
        if not sample.is_known:
            lines.append(f"{options.id!r} has no history, and gets the default list. For an item, add --item.")
        lines.append(format_table(sample.rows))
    if other_matches:
        lines += [
            "",
            format_table([("Id", f"Other matches ({len(other_matches):,})"), *other_matches[:MAX_OTHER_MATCHES]]),
        ]
    return "\n".join(lines)


def _show_status(invocation: Invocation) -> str:
    status = get_root_status(ReleaseStore(invocation.store), _select_release(invocation))
    return json.dumps(status, indent=2) if invocation.options.json else format_root_status(status)


def _compare_releases(invocation: Invocation) -> str:
    store, options = invocation.store, invocation.options
    old, new = ReleaseStore(store).select_release_pair(options.first_release, options.second_release)
    if options.user_id is not None:
        return format_user_diff(store, old, new, options.user_id)
    return format_diff(store, old, new, compare_lists(ReleaseSampler(store, new), old, new))


def _write_report(invocation: Invocation) -> str:
    release = _select_release(invocation)
    Path(invocation.options.output).write_text(render_report(invocation.store, release), "utf-8")
    return f"Wrote {invocation.options.output}: report of {release.id}"


def _write_files(invocation: Invocation) -> str:
    store, config, options = invocation.store, invocation.config, invocation.options
    live = ReleaseStore(store).select_release(getattr(options, "release", None))
    destination = outputs.Destination(options.destination, options.format, options.wait)
    outputs.validate_destination(store, destination, config.sources)
    match options.command:
        case "export":
            if options.date and live.day < options.date:
                raise ReleaseRefused(f"The release {live.id} is older than {options.date}. Nothing was exported.")
            outputs.export_release(store, live, destination)
        case "predict":
            outputs.export_predictions(store, live, config, options.pairs, destination)
        case "similar":
            outputs.export_similar(store, live, config, options.of, destination)
        case _:
            outputs.export_fold_in(store, live, config, parse_overrides(options.set), invocation.run_date, destination)
    return f"Wrote {options.destination}: {options.command} of {live.id}"


def _evaluate_model(invocation: Invocation) -> str:
    if invocation.options.live:
        return run_live_evaluation(invocation.store, invocation.config, invocation.run_date)
    arguments = invocation.store, invocation.config, invocation.run_date, invocation.tracker
    return format_evaluation(experiments.run_evaluation(*arguments, invocation.options.lists))


def _run_sweep(invocation: Invocation) -> str:
    arguments = invocation.store, invocation.config, invocation.run_date, invocation.tracker
    return experiments.run_sweep(*arguments, invocation.options.output)


def _roll_back(invocation: Invocation) -> str:
    with _lock_existing_root(invocation):
        previous = ReleaseStore(invocation.store).get_live_release()
        release = roll_back_release(invocation.store)
        for changed_release in (previous, release):
            announce_release(invocation.store, changed_release, invocation.config, invocation.tracker)
    return f"{release.id} is live again. Run `export` to refresh any exported files."


def _retract_files(invocation: Invocation) -> str:
    with _lock_existing_root(invocation):
        load = retract_path(invocation.store, invocation.options.file, invocation.run_date.day)
    event_count = sum(load.withdrawn_counts.values())
    return f"Retracted {len(load.files)} file(s) with {event_count:,} event(s). The next run leaves them out."


def _maintain_root(invocation: Invocation) -> str:
    # Delta's VACUUM takes whole hours.
    retention_hours = ceil(max(invocation.options.retain_hours, 0))
    with _lock_existing_root(invocation):
        dropped_ids = maintain_root(invocation.store, invocation.config.keep_releases, retention_hours)
    return f"Dropped {len(dropped_ids)} release(s)."


def _erase_users(invocation: Invocation) -> str:
    store, options = invocation.store, invocation.options
    with _lock_existing_root(invocation):
        return json.dumps(erase_users(store, read_user_ids(store.spark, options.ids, options.file)), indent=2)


def _run_doctor(invocation: Invocation) -> str:
    for component, finding in check_installation(invocation.store):
        _print_output(f"ok  {component:10}{finding}")
    return "The installation works."


COMMANDS: dict[str, Callable[[Invocation], str]] = {
    "demo": _run_demo,
    "init": _write_config,
    **dict.fromkeys(STAGE_COMMANDS, _run_stage),
    "show": _show_list,
    "status": _show_status,
    "diff": _compare_releases,
    "report": _write_report,
    "evaluate": _evaluate_model,
    "sweep": _run_sweep,
    **dict.fromkeys(("export", "predict", "fold-in", "similar"), _write_files),
    "rollback": _roll_back,
    "retract": _retract_files,
    "maintain": _maintain_root,
    "erase": _erase_users,
    "doctor": _run_doctor,
}
