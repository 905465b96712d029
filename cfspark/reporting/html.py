"""A self-contained HTML page on one release."""

import io
from collections.abc import Sequence
from html import escape
from operator import itemgetter

from cfspark.config import build_config
from cfspark.config.placements import MAIN_PLACEMENT
from cfspark.reporting.diff import build_item_change_rows, build_overlap_rows, build_setting_rows
from cfspark.reporting.evaluation import build_evaluation_rows, build_placement_rows, read_saved_evaluation
from cfspark.reporting.plots import plot_loss_curves
from cfspark.reporting.samples import build_item_sample, build_placement_sample, build_user_sample
from cfspark.reporting.status import (
    Status,
    describe_check_result,
    describe_model,
    get_release_state,
    get_release_status,
)
from cfspark.schemas.models import RankingRecord, TrainRecord
from cfspark.schemas.releases import ListChanges, LoadSummary, PublishRecord, Release
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore

SAMPLE_USER_COUNT = 2
SAMPLE_ITEM_COUNT = 2
SAMPLE_ROW_COUNT = 10
MAX_CHANGED_ITEMS = 5
STRATEGY_LABELS = {
    "ranker": "Time-aware ranker",
    "factors": "Factors alone",
    "trending": "Recent best sellers",
    "popularity": "All-time best sellers",
}
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 1120px; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { font-size: 1.1rem; margin: 1.6rem 0 .4rem } h3 { font-size: 1rem; margin: 1rem 0 .2rem }
p { color: #55606e; margin: .3rem 0 } svg { width: 100%; height: auto }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(480px, 100%), 1fr)); column-gap: 2.5rem }
section { overflow-x: auto } .wide { grid-column: 1 / -1 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { text-align: left; padding: .2rem .7rem .2rem 0; border-bottom: 1px solid #e4e8ee } th { color: #55606e }
table + table { margin-top: .8rem } small { font-size: 1rem; font-weight: 500; color: #55606e }
.bar { display: flex; gap: .8rem; align-items: center } .bar span { width: 13rem } meter { flex: 0 1 24rem }
"""


def render_report(store: TableStore, release: Release) -> str:
    """Return the page of a release whose lists are written, with the latest evaluation of its settings."""
    releases = ReleaseStore(store)
    status = get_release_status(releases, release)
    trained = TrainRecord.model_validate(status["train"])
    published = PublishRecord.model_validate(status["publish"]) if status["publish"] else None
    sections = [_render_section("Quality", _render_quality(store, release, trained.ranking), is_wide=True)]
    if published:
        sections += [*_render_changes(releases, release, published.changes), *_render_exposure(published)]
    sections += _render_samples(store, release)
    sections.append(_render_section("Data", _render_row_counts(status)))
    if published:
        check_rows = [(check.name, describe_check_result(check), check.detail) for check in published.checks]
        sections.append(_render_section("Checks", _render_table([("Check", "Result", "Finding"), *check_rows])))
    sections.append(_render_section("Training loss", _render_loss_curve(trained.losses)))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>cfspark {release.day}</title><style>{STYLE}</style>"
        f"<h1>Release {release.id} <small>{get_release_state(status)}</small></h1>"
        f"<p>{escape(describe_model(trained))}</p><main>{''.join(sections)}</main></html>"
    )


def _render_changes(releases: ReleaseStore, release: Release, changes: ListChanges | None) -> list[str]:
    if not changes:
        return []
    tables = [build_overlap_rows(changes)]
    if previous := releases.find_release(changes.old_release_id):
        tables.append(build_setting_rows(previous, release))
    gains, losses = (rows[: MAX_CHANGED_ITEMS + 1] for rows in build_item_change_rows(changes))
    return [
        _render_section(
            f"Change since {changes.old_release_id}", "".join(_render_table(rows) for rows in tables if rows[1:])
        ),
        _render_section(
            "Items whose exposure changed", "".join(_render_table(rows) for rows in (gains, losses) if rows[1:])
        ),
    ]


def _render_exposure(published: PublishRecord) -> list[str]:
    rows = [
        ("Among the checked lists", "Fraction"),
        ("Eligible items that appear in a list", f"{published.coverage:.1%}"),
        ("List slots held by the top n items", f"{published.concentration:.1%}"),
        ("List slots filled from the default list", f"{published.fallback_fraction:.1%}"),
    ]
    sections = [_render_section("Coverage", _render_table(rows))]
    if groups := published.group_exposure:
        group_rows = [(group.group, f"{group.slot_fraction:.1%}", f"{group.pair_fraction:.1%}") for group in groups]
        table = _render_table([("Group", "Of list slots", "Of users' history"), *group_rows])
        sections.append(_render_section("Exposure by group", table))
    return sections


def _render_row_counts(status: Status) -> str:
    load, matrix_stats = LoadSummary.model_validate(status["load"]), status["train"]["size"]
    counts = [
        ("Rows read for this release", load.read_count),
        *((f"– {reason}", count) for reason, count in load.rejected_counts.items()),
        ("– duplicate", load.duplicate_count),
        ("Events kept", load.kept_count),
        *((f"Earlier events {reason}", count) for reason, count in load.withdrawn_counts.items()),
        ("User-item pairs", matrix_stats["pairs"]),
        ("Users", matrix_stats["users"]),
        ("Items", matrix_stats["items"]),
        ("Recommendations", status["recommend"]["rows"]),
    ]
    return _render_table([("", "Count"), *((label, f"{count:,}") for label, count in counts)])


def _render_loss_curve(losses: Sequence[float]) -> str:
    buffer = io.StringIO()
    empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    plot_loss_curves({"loss": losses}).savefig(buffer, format="svg", metadata=empty_metadata)
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def _render_quality(store: TableStore, release: Release, ranking: RankingRecord | None) -> str:
    parts = []
    if ranking and (validation := ranking.validation):
        best_ndcg = max(validation.ndcg.values()) or 1
        for strategy, ndcg in sorted(validation.ndcg.items(), key=itemgetter(1), reverse=True):
            label = STRATEGY_LABELS[strategy] + (" (in use)" if strategy == ranking.strategy else "")
            parts.append(
                f'<div class="bar"><span>{label}</span><meter value="{ndcg / best_ndcg:.3f}"></meter>{ndcg:.3f}</div>'
            )
        window = f"the {ranking.window_days} days before {validation.end_time:%Y-%m-%d}"
        parts.append(f"<p>NDCG@10 for {validation.user_count:,} users on {window}, which the models had not seen.</p>")
    elif ranking:
        parts.append(f"<p>Lists are ranked by {escape(ranking.describe())}.</p>")
    if saved := read_saved_evaluation(store, release.config_digest):
        result, day = saved
        header, *rows = build_evaluation_rows(result)
        parts.append(f"<p><b>{escape(result.verdict())}</b> {escape(f'Measured for {day}, {result.split}.')}</p>")
        parts.append(_render_table([header, *(row for row in rows if row[1] == "all")]))
        if result.placements:
            parts.append(_render_table(build_placement_rows(result)))
    else:
        parts.append("<p><code>cfspark evaluate</code> adds more metrics and baselines for these settings.</p>")
    return "".join(parts)


def _render_samples(store: TableStore, release: Release) -> list[str]:
    filters = {"release_id": [release.id]}
    users = [str(row["id"]) for row in store.lookup_rows("user_factors", filters, SAMPLE_USER_COUNT, ["id"])]
    popular_rows = sorted(store.lookup_rows("popular", filters), key=itemgetter("rank"))
    items = list(dict.fromkeys(str(row["item"]) for row in popular_rows))[:SAMPLE_ITEM_COUNT]
    sections = []
    for user in users:
        table = _render_table(build_user_sample(store, release.id, user).rows[: SAMPLE_ROW_COUNT + 1])
        sections.append(_render_section(f"List of user {user}", table, is_wide=True))
    for item in items:
        sections.append(
            _render_section("Neighbours", _render_table(build_item_sample(store, release.id, item, limit=5)))
        )
    keys = {"user": users[:1], "item": items[:1]}
    for name, placement in build_config(release.config).resolve_placements().items():
        if name != MAIN_PLACEMENT:
            key = next(iter(keys.get(placement.query_type, [])), None)
            table = _render_table(build_placement_sample(store, release, name, key, limit=SAMPLE_ROW_COUNT))
            is_per_user = placement.query_type == "user"
            title = f"Placement {name}, for user {key}" if is_per_user else f"Placement {name}"
            sections.append(_render_section(title, table, is_wide=is_per_user))
    return sections


def _render_section(title: str, body: str, is_wide: bool = False) -> str:
    attributes = ' class="wide"' if is_wide else ""
    return f"<section{attributes}><h2>{escape(title)}</h2>{body}</section>"


def _render_table(rows: Sequence[Sequence[str]]) -> str:
    lines = []
    for index, row in enumerate(rows):
        tag = "td" if index else "th"
        lines.append(f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>")
    return f"<table>{''.join(lines)}</table>"
