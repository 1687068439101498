"""Draws duly's lead in each workload as a bar, on a logarithmic scale, with a mark at its target."""

import math
from html import escape
from typing import NamedTuple

LEFT, SPAN, TOP, STEP = 300, 420, 60, 28
TITLE = "Times better than the best peer, with fsync always. A mark shows the target."


class Bar(NamedTuple):
    title: str
    lead: float
    target: float


def draw(bars: list[Bar]) -> str:
    most = max(max(bar.lead, bar.target) for bar in bars)
    width, bottom = LEFT + SPAN + 70, TOP + STEP * len(bars)

    def x(times: float) -> int:
        return round(LEFT + SPAN * math.log(max(times, 1)) / math.log(most))

    parts = [
        f'<rect width="{width}" height="{bottom + 16}" fill="#fff"/>',
        f'<text x="16" y="24" font-weight="600">{TITLE}</text>',
    ]
    for tick in (tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick <= most):
        parts.append(f'<path d="M{x(tick)} {TOP - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick)}" y="{TOP - 10}" text-anchor="middle">{tick}x</text>')
    for index, bar in enumerate(bars):
        y, colour = TOP + STEP * index, "#2f6f8f" if bar.lead >= bar.target else "#c9822b"
        label = f"{bar.lead:.1f}x" + ", short of its target" * (bar.lead < bar.target)
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 18}" text-anchor="end">{escape(bar.title)}</text>',
            f'<path d="M{LEFT} {y + 14}H{x(bar.lead)}" stroke="{colour}" stroke-width="16"/>',
            f'<path d="M{x(bar.target)} {y + 2}v24" stroke="#111" stroke-width="2"/>',
            f'<text x="{x(max(bar.lead, bar.target)) + 8}" y="{y + 18}">{label}</text>',
        ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 16}" '
        'font-family="sans-serif" font-size="13" fill="#222">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
