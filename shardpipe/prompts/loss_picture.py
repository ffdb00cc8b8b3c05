"""The loss by step as an SVG picture, which needs no plotting library."""

import math
from collections.abc import Sequence
from statistics import fmean

_WIDTH, _HEIGHT = 640, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 616, 40, 308
_MAX_POINTS = 1000


def loss_svg(losses: Sequence[float]) -> str:
    stride = math.ceil(len(losses) / _MAX_POINTS)
    means = [(i + 1, fmean(losses[i : i + stride])) for i in range(0, len(losses), stride)]
    loss_ticks = _ticks(max(loss for _, loss in means) or 1.0)
    step_ticks = _ticks(max(len(losses), 5))

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / step_ticks[-1]:.1f}"

    def y(loss: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * loss / loss_ticks[-1]:.1f}"

    title = "Training loss" if stride == 1 else f"Training loss (mean of every {stride} steps)"
    points = " ".join(f"{x(step)},{y(loss)}" for step, loss in means)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" height="{_HEIGHT}"'
        ' font-family="sans-serif" font-size="12" fill="#333">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        f'<text x="{_LEFT}" y="24" font-size="15">{title}</text>',
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 12}" text-anchor="middle">step</text>',
        *(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>' for tick in loss_ticks),
        *(f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>' for tick in loss_ticks),
        *(f'<text x="{x(tick)}" y="{_BOTTOM + 18}" text-anchor="middle">{tick:,.0f}</text>' for tick in step_ticks),
        f'<polyline points="{points}" fill="none" stroke="#1f6fb5" stroke-width="1.5"/>',
        f'<circle cx="{x(means[-1][0])}" cy="{y(means[-1][1])}" r="3" fill="#1f6fb5"/>',
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


def _ticks(highest: float) -> list[float]:
    """Round values from 0 to at least `highest`, in at most six intervals."""
    unit = 10.0 ** math.floor(math.log10(highest / 6))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= highest)
    return [spacing * i for i in range(math.ceil(highest / spacing) + 1)]
