"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # Okabe and Ito's
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 340, 190, 52, 14, 10, 22  # pixels
_MOST_POINTS = 400

Curve = Sequence[tuple[float, float]]


def colour(run_number: int) -> str:
    return COLOURS[run_number % len(COLOURS)]


def _thinned(curve: Curve) -> Curve:
    """Means over runs of points, so that a long run's page stays small."""
    size = math.ceil(len(curve) / _MOST_POINTS) or 1
    groups = [curve[start : start + size] for start in range(0, len(curve), size)]
    return [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def line_chart(title: str, curves: Sequence[Curve]) -> str:
    """One curve of (step, value) per run; some may be empty."""
    curves = [_thinned(curve) for curve in curves]
    steps, values = zip(*(point for curve in curves for point in curve), strict=True)
    last, margin = max(*steps, 5), (max(values) - min(values)) * 0.05 or abs(values[0]) * 0.05 or 1
    low, high = min(values) - margin, max(values) + margin

    def x(step: float) -> str:
        return f"{_LEFT + step / last * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (high - value) / (high - low) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = [
        f'<path class="grid" d="M{x(0)} {y(tick)}H{x(last)}"/>'
        f'<text x="{_LEFT - 5}" y="{y(tick)}" dy="4" text-anchor="end">{tick:.4g}</text>'
        for tick in _ticks(low, high)
    ]
    parts += [f'<text x="{x(t)}" y="{_HEIGHT - 6}" text-anchor="middle">{t:,.0f}</text>' for t in _ticks(0, last)]
    for number, curve in enumerate(curves):
        points = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
        parts.append(f'<polyline points="{points}" stroke="{colour(number)}"/>')
        parts += [
            f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{colour(number)}">'
            f"<title>step {step}: {value:.5g}</title></circle>"
            for step, value in (curve if len(curve) <= 30 else [])
        ]
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f'<figure class="chart"><figcaption>{escape(title)}</figcaption>{svg}</figure>'
