"""The levels of a run as an SVG picture, which needs no library to draw or to view."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from inferry.core.errors import printable
from inferry.tools.bench.load import PERCENTILES, Level

_WIDTH, _HEIGHT, _MARGIN, _TOP = 300, 200, 64, 90  # of a panel, beside it, and above it
_COLOURS = ("#0b7285", "#e8890c", "#c2255c")

Series = Mapping[str, Sequence[float]]


def draw(title: str, levels: Sequence[Level]) -> str:
    levels = sorted((each for each in levels if each.requests), key=lambda each: each.concurrency)
    names = [f"p{each}" for each in PERCENTILES]
    panels: dict[str, Series] = {
        "Requests/s": {"": [each.requests_per_second for each in levels]},
        "Latency, ms": {name: [each.latency_ms[name] for each in levels] for name in names},
    }
    if all(each.first_token_ms for each in levels):
        panels["First token, ms"] = {n: [each.first_token_ms[n] for each in levels] for n in names}
    width, height = len(panels) * (_WIDTH + _MARGIN) + _MARGIN // 2, _TOP + _HEIGHT + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12" fill="#343a40">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="{_MARGIN}" y="32" font-size="15">{escape(printable(title))}</text>',
    ]
    for place, (name, series) in enumerate(panels.items()):
        parts.append(f'<g transform="translate({_MARGIN + place * (_WIDTH + _MARGIN)} {_TOP})">')
        parts += [*_panel(name, [each.concurrency for each in levels], series), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(title: str, concurrencies: list[int], series: Series) -> Iterator[str]:
    step = _round_up(max(map(max, series.values())) / 4)
    xs = [_WIDTH * (i + 0.5) / len(concurrencies) for i in range(len(concurrencies))]
    yield f'<text y="-18" font-weight="bold">{title}</text>'
    for tick in range(5):
        y = _HEIGHT * (1 - tick / 4)
        yield f'<path d="M0 {y}H{_WIDTH}" stroke="#dee2e6"/>'
        yield f'<text x="-8" y="{y + 4}" text-anchor="end">{tick * step:,g}</text>'
    for x, concurrency in zip(xs, concurrencies, strict=True):
        yield f'<text x="{x:.1f}" y="{_HEIGHT + 18}" text-anchor="middle">{concurrency}</text>'
    yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 40}" text-anchor="middle">Concurrency</text>'
    for place, (name, values) in enumerate(series.items()):
        points = [(x, _HEIGHT * (1 - v / step / 4)) for x, v in zip(xs, values, strict=True)]
        colour, path = _COLOURS[place], " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points)
        yield f'<text x="{_WIDTH - 100 + 36 * place}" y="-18" fill="{colour}">{name}</text>'


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * each for each in (1, 1.5, 2, 2.5, 5, 10) if unit * each >= value)
