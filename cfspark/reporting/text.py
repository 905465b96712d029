"""Plain text for a terminal."""

from collections.abc import Iterable, Mapping, Sequence


def escape_control_characters(value: object) -> str:
    """Return `value` as text in which control characters are escaped, so that an id cannot control the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as left-aligned columns."""
    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def format_counts(counts: Mapping[str, int], label: str) -> str:
    """Return a total and its parts, such as `3 rejected (1 bad value, 2 no user)`."""
    parts = ", ".join(f"{count:,} {reason}" for reason, count in sorted(counts.items()))
    total = f"{sum(counts.values()):,} {label}"
    return f"{total} ({parts})" if parts else total
