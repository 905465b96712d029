"""The result of `cfspark evaluate --live` as text."""

from collections.abc import Sequence

from cfspark.evaluation.live import SplitCheck, VariantResult
from cfspark.reporting.text import format_table

EXPLANATION = "A user followed a list if they took one of its items while it was live. ± is a 95% interval over users."


def format_live_evaluation(release_ids: Sequence[str], results: Sequence[VariantResult], split: SplitCheck) -> str:
    """Return one row for each list and variant, and the check of the split. `release_ids` start with the live one."""
    rows = [("List", "Variant", "Active users", "Followed", "Against control", "Items per user")]
    for result in results:
        rate, items = result.follow_rate, result.followed_items
        comparison = ""
        if difference := result.difference:
            verdict = "significant" if abs(difference.mean) > difference.error else "within the interval"
            comparison = f"{difference.mean:+.1%} ±{difference.error:.1%}, {verdict}"
        rate_text, items_text = f"{rate.mean:.1%} ±{rate.error:.1%}", f"{items.mean:.3f} ±{items.error:.3f}"
        rows.append((result.list_name, result.variant, f"{result.active_count:,}", rate_text, comparison, items_text))
    lines = [f"Releases: {', '.join(reversed(release_ids))}", format_table(rows), EXPLANATION]
    if len(split.shares) > 1:
        sizes = ", ".join(
            f"{name} {split.user_counts[name]:,} ({share:.1%} intended)" for name, share in split.shares.items()
        )
        verdict = "ok" if split.passed else "FAILED, so the comparison may be biased"
        lines.append(f"Split: {sizes}: {verdict} (p = {split.p_value:.2g})")
    return "\n".join(lines)
