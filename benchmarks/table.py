"""The table, in Markdown that also reads well on a terminal."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.harness import FLOOR, OURS
from benchmarks.rows import Row, Unit

HEADINGS = ("Scenario", "Ours", "Peer", "Floor", "Trips", "Ratio (spread)", "Unpinned", "Target")
_SCALES = {
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs")),
    "B": ((1e6, "MB"), (1e3, "kB"), (1, "B")),
}


def table(rows: Sequence[Row]) -> str:
    return markdown([HEADINGS, *map(_cells, rows)])


def markdown(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in ruled)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def amount(value: float, unit: Unit) -> str:
    if scales := _SCALES.get(unit):
        factor, name = next((scale for scale in scales if abs(value) >= scale[0]), scales[-1])
        return f"{number(value / factor)} {name}"
    return number(value) + unit


def _cells(row: Row) -> tuple[str, ...]:
    def figure(side: str) -> str:
        return amount(row.median(side), row.unit) if side in row.samples else ""

    return (
        row.name,
        figure(OURS),
        f"{figure(row.peer)} {row.peer}" if row.peer else "",
        figure(FLOOR),
        "" if row.round_trips is None else number(round(row.round_trips, 1)),
        _ratio(row),
        _unpinned(row),
        _target(row),
    )


def _ratio(row: Row) -> str:
    if (ratio := row.ratio) is None:
        return ""
    spread = f" ({number(ratio.low)}-{number(ratio.high)})" if ratio.low < ratio.high else ""
    return f"{number(ratio.value)}x{spread}"


def _unpinned(row: Row) -> str:
    if row.unpinned is None:
        return ""
    free = replace(row, samples=row.unpinned)
    ratio = f", {number(free.ratio.value)}x" if free.ratio else ""
    return amount(free.median(OURS), row.unit) + ratio


def _target(row: Row) -> str:
    if (target := row.target) is None:
        return ""
    parts = []
    if target.ratio is not None:
        parts.append(f"{number(target.ratio)}x")
    if target.at_most is not None:
        parts.append(f"at most {amount(target.at_most, row.unit)}")
    if target.round_trips is not None:
        parts.append(f"{target.round_trips} trip{'s' if target.round_trips > 1 else ''}")
    return f"{', '.join(parts)}: {'met' if row.meets_target else 'MISSED'}"
