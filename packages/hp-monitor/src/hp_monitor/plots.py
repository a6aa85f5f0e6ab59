"""A line plot as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 460, 230, 62, 18, 12, 26
_MOST_POINTS = 400


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    points: Mapping[int, float]
    dashed: bool = False


def plot(lines: Sequence[Line], marks: Sequence[int] = ()) -> str:
    """`marks` are steps to point out. A value that is not finite is left out, and its step is marked."""
    marks = sorted(
        {*marks, *(step for line in lines for step, v in line.points.items() if not math.isfinite(v))}
    )
    drawn = [(line, _thinned([(s, v) for s, v in line.points.items() if math.isfinite(v)])) for line in lines]
    steps, values = (
        [s for line in lines for s in line.points],
        [v for _, points in drawn for _, v in points] or [0],
    )
    xs, ys = _ticks(min(steps), max(*steps, min(steps) + 1), least=1), _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * (step - xs[0]) / (xs[-1] - xs[0]), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">']
    for tick in ys:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:.5g}</text>')
    parts += [f'<text x="{x(tick)}" y="{_HEIGHT - 8}" text-anchor="middle">{tick:,.0f}</text>' for tick in xs]
    inside = [step for step in marks if xs[0] <= step <= xs[-1]][:_MOST_POINTS]
    parts += [
        f'<path class="mark" d="M{x(s)} {_TOP}V{_HEIGHT - _BOTTOM}"><title>step {s}</title></path>'
        for s in inside
    ]
    for line, points in drawn:
        path, dashes = " ".join(f"{x(s)},{y(v)}" for s, v in points), ' stroke-dasharray="5 4"' * line.dashed
        title = f"<title>{escape(line.label)}</title>"
        parts.append(f'<polyline points="{path}" stroke="{line.colour}"{dashes}>{title}</polyline>')
        parts += [
            f'<circle cx="{x(s)}" cy="{y(v)}" r="2.5" fill="{line.colour}">'
            f"<title>step {s:.0f}: {v:.5g}</title></circle>"
            for s, v in (points if len(points) <= 40 else ())
        ]
    return "".join([*parts, "</svg>"])


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Of each stretch, the point farthest from its mean, so that spikes stay."""
    size = max(math.ceil(len(points) / _MOST_POINTS), 1)
    stretches = [points[start : start + size] for start in range(0, len(points), size)]
    means = [fmean(value for _, value in stretch) for stretch in stretches]
    return [
        max(stretch, key=lambda point: abs(point[1] - mean))
        for stretch, mean in zip(stretches, means, strict=True)
    ]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    if high - low <= 1e-4 * abs(high):
        low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = max(next(power * n for n in (1, 2, 5, 10) if power * n >= (high - low) / 5), least)
    return [gap * n for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
