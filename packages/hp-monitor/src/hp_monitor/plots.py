"""Draws a line plot as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 460, 230, 62, 18, 12, 26
_MAX_POINTS = 400


@dataclass(frozen=True)
class Line:
    """One curve, with a value for each step."""

    label: str
    colour: str
    points: Mapping[int, float]
    dashed: bool = False


def plot(lines: Sequence[Line], marks: Sequence[int] = ()) -> str:
    """Return the SVG, with a vertical line at each step in `marks` and at each value that is not finite."""
    broken = (step for line in lines for step, v in line.points.items() if not math.isfinite(v))
    marks = sorted({*marks, *broken})
    drawn = [
        (line, _downsampled([(s, v) for s, v in line.points.items() if math.isfinite(v)])) for line in lines
    ]
    steps = [step for line in lines for step in line.points]
    values = [value for _, points in drawn for _, value in points] or [0]
    xs, ys = _ticks(min(steps), max(*steps, min(steps) + 1), min_gap=1), _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * (step - xs[0]) / (xs[-1] - xs[0]), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">']
    for tick in ys:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:.5g}</text>')
    parts += [f'<text x="{x(tick)}" y="{_HEIGHT - 8}" text-anchor="middle">{tick:,.0f}</text>' for tick in xs]
    inside = [step for step in marks if xs[0] <= step <= xs[-1]][:_MAX_POINTS]
    parts += [
        f'<path class="mark" d="M{x(s)} {_TOP}V{_HEIGHT - _BOTTOM}"><title>step {s}</title></path>'
        for s in inside
    ]
    for line, points in drawn:
        path = " ".join(f"{x(s)},{y(v)}" for s, v in points)
        dashes = ' stroke-dasharray="5 4"' if line.dashed else ""
        title = f"<title>{escape(line.label)}</title>"
        parts.append(f'<polyline points="{path}" stroke="{line.colour}"{dashes}>{title}</polyline>')
        parts += [
            f'<circle cx="{x(s)}" cy="{y(v)}" r="2.5" fill="{line.colour}">'
            f"<title>step {s:.0f}: {v:.5g}</title></circle>"
            for s, v in (points if len(points) <= 40 else ())
        ]
    return "".join([*parts, "</svg>"])


def _downsampled(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Downsample a curve. Each bucket keeps the point farthest from its mean, so that spikes stay."""
    size = max(math.ceil(len(points) / _MAX_POINTS), 1)
    buckets = [points[start : start + size] for start in range(0, len(points), size)]
    means = [fmean(value for _, value in bucket) for bucket in buckets]
    return [
        max(bucket, key=lambda point: abs(point[1] - mean))
        for bucket, mean in zip(buckets, means, strict=True)
    ]


def _ticks(low: float, high: float, min_gap: float = 0) -> list[float]:
    """Return round tick values that span the range, at least `min_gap` apart."""
    if high - low <= 1e-4 * abs(high):
        low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = max(next(power * n for n in (1, 2, 5, 10) if power * n >= (high - low) / 5), min_gap)
    return [gap * n for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
