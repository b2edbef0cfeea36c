"""The ratios as bars that leave 1x on a logarithmic axis."""

import math
from collections.abc import Sequence
from html import escape

from benchmarks.rows import Ratio, Row
from benchmarks.table import number

WIDTH, LINE = 980, 19
TOP, BOTTOM = 78, 34
LEFT, RIGHT = 350, 750
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)
AHEAD, BEHIND, INK, FAINT = "#2b7bba", "#e08214", "#222", "#666"


def chart(rows: Sequence[Row], caption: str) -> str:
    drawn = [(row, ratio) for row in rows if (ratio := row.ratio)]
    bottom = TOP + LINE * len(drawn)
    legend = "Bar: ratio of the medians, cut at the axis's ends. Line: middle half of rounds. "
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + BOTTOM}" '
        f'width="{WIDTH}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(12, 24, "How many times better than the peer", extra='font-size="16"'),
        _text(12, 44, legend + "Diamond: target.", FAINT),
        _text(12, bottom + 22, caption, FAINT),
    ]
    for tick in TICKS:
        parts.append(_line(_x(tick), TOP - 4, _x(tick), bottom, FAINT if tick == 1 else "#ddd"))
        parts.append(_text(_x(tick), TOP - 9, f"{tick:g}x", FAINT, 'text-anchor="middle"'))
    for index, (row, ratio) in enumerate(drawn):
        parts += _bar(row, ratio, TOP + LINE * index + LINE // 2)
    return "\n".join([*parts, "</svg>", ""])


def _bar(row: Row, ratio: Ratio, y: int) -> list[str]:
    colour = AHEAD if ratio.value >= 1 else BEHIND
    parts = [
        _text(LEFT - 10, y + 4, row.name.replace("`", ""), extra='text-anchor="end"'),
        _line(_x(1), y, _x(ratio.value), y, colour, width=12),
        _line(_x(ratio.low), y, _x(ratio.high), y, INK),
        _text(RIGHT + 52, y + 4, f"{number(ratio.value)}x", extra='text-anchor="end"'),
        _text(RIGHT + 60, y + 4, row.peer or "", FAINT),
    ]
    if row.target and row.target.ratio:
        diamond = f"M{_x(row.target.ratio)} {y - 5}l4 5l-4 5l-4 -5z"
        parts.append(f'<path d="{diamond}" fill="#fff" stroke="{INK}"/>')
    return parts


def _x(ratio: float) -> int:
    share = math.log(ratio / TICKS[0], TICKS[-1] / TICKS[0])
    return round(LEFT + (RIGHT - LEFT) * min(max(share, 0), 1))


def _line(x1: int, y1: int, x2: int, y2: int, colour: str, width: int = 1) -> str:
    return f'<path d="M{x1} {y1}L{x2} {y2}" stroke="{colour}" stroke-width="{width}"/>'


def _text(x: int, y: int, text: str, colour: str = INK, extra: str = "") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" {extra}>{escape(text)}</text>'
