"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # Okabe and Ito's
_WIDTH, _HEIGHT, _TOP, _BOTTOM, _GAP = 340, 190, 10, 22, 6  # pixels
_CHARACTER = 7.1  # pixels: a digit of the widest usual system font, at the labels' size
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


def _value_labels(ticks: Sequence[float]) -> list[str]:
    """With as few digits as tell each tick's value."""
    slack = (ticks[-1] - ticks[0]) / 1000
    digits = next((n for n in range(4, 17) if all(abs(float(f"{tick:.{n}g}") - tick) <= slack for tick in ticks)), 4)
    return [f"{tick:.{digits}g}" for tick in ticks]


def _step_label(step: float) -> str:
    size, letter = (1e6, "M") if step >= 1e6 else (1e3, "k") if step >= 1e4 else (1, "")
    return f"{step / size:,g}{letter}"


def line_chart(title: str, curves: Sequence[Curve]) -> str:
    """One curve of (step, value) per run; some may be empty."""
    curves = [_thinned(curve) for curve in curves]
    steps, values = zip(*(point for curve in curves for point in curve), strict=True)
    low, high, last = min(values), max(values), max(*steps, 5)
    is_flat = math.isclose(low, high)  # thinning leaves rounding errors on a constant
    margin = (abs(low) if is_flat else high - low) * 0.05 or 1
    low, high = low - margin, high + margin
    ticks, step_ticks = _ticks(low, high), _ticks(0, last)
    labels = _value_labels(ticks)
    left = 2 * _GAP + _CHARACTER * max(5, *map(len, labels))
    right = _GAP + _CHARACTER * len(_step_label(step_ticks[-1])) / 2

    def x(step: float) -> str:
        return f"{left + step / last * (_WIDTH - left - right):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (high - value) / (high - low) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = [
        f'<path class="grid" d="M{x(0)} {y(tick)}H{x(last)}"/>'
        f'<text x="{left - _GAP:.1f}" y="{y(tick)}" dy="4" text-anchor="end">{label}</text>'
        for tick, label in zip(ticks, labels, strict=True)
    ]
    parts += [f'<text x="{x(t)}" y="{_HEIGHT - 6}" text-anchor="middle">{_step_label(t)}</text>' for t in step_ticks]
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
