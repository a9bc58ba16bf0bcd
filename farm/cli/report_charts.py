"""The report's charts. Shapes are SVG that stretches with the page, and labels are HTML over it.

A state's name is also the CSS class that gives it its colour.
"""

import html
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from ..api import display
from ..store.timeline import STEPS

Levels = Mapping[str, Sequence[float]]  # slots in each state, step by step
Ticks = Iterable[tuple[float, str]]  # labels, each at its share of the way along an axis

MOST_CHARACTERS = 2500  # of any one text, so that the page has a bound
_HEIGHT = 200  # of every drawing, in its own units
_TIME_UNITS = (86400, "d"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"), (1e-6, "µs")
_SIZE_UNITS = (1 << 40, "TB"), (1 << 30, "GB"), (1 << 20, "MB"), (1 << 10, "KB"), (1, "B")
_NOTHING = (0.0,) * STEPS


def text(words: str) -> str:
    """Anyone's words, with nothing in them that a browser would obey."""
    cut = words[:MOST_CHARACTERS] + ("…" if len(words) > MOST_CHARACTERS else "")
    return html.escape(display.plain(cut))


def time_label(seconds: float) -> str:
    return _in_units(seconds, _TIME_UNITS)


def size_label(size: float) -> str:
    return _in_units(size, _SIZE_UNITS)


def legend(names: Mapping[str, str]) -> str:
    keys = (f'<span><i class="{state}"></i>{text(name)}</span>' for state, name in names.items())
    return f'<p class="legend">{"".join(keys)}</p>'


def busy_slots(lanes: Sequence[Any], busy: Sequence[str], seconds: float) -> str:
    states = {state for lane in lanes for state in lane["levels"]}
    levels = {s: _sum(lane["levels"].get(s, _NOTHING) for lane in lanes) for s in states}
    top = _peak(levels)
    drawing = _svg(_areas(levels, busy, top), STEPS, "Busy slots over time")
    return _chart(drawing, _time_ticks(seconds), _count_ticks(top))


def workers(lanes: Sequence[Any], busy: Sequence[str], seconds: float) -> str:
    rows, before = [], 0
    for lane in lanes:
        first, count = lane["first"], lane["workers"]
        name, about = first["name"], display.counted(sum(lane["bundles"]), "bundle")
        if count > 1:
            name = f"workers {before + 1:,}–{before + count:,}"
        else:
            about = f"{display.counted(first['slots'], 'slot')}, {about}"
            about += f"; left: {first['why'][:200]}" if first["why"] else ""
        before += count
        shapes = _areas(lane["levels"], busy, _peak(lane["levels"]))
        shapes += _marks("bundle", lane["bundles"], _HEIGHT // 3)
        shapes += _marks("loss", lane["losses"], _HEIGHT)
        rows.append(
            f'<div class="lane" title="{text(f"{name[:100]}: {about}")}">'
            f"<span><bdi>{text(name[:100])}</bdi></span>{_svg(shapes, STEPS, name[:100])}</div>"
        )
    height = min(max(260 // len(lanes), 14), 48)
    return _chart("".join(rows), _time_ticks(seconds), (), f"--lane:{height}px")


def histogram(
    spread: Sequence[Any],
    edges: Sequence[float],
    states: Sequence[str],
    label: Callable[[float], str],
    marks: Iterable[float],
) -> str:
    """The round values `marks` label the axis, which is logarithmic, as far as they fit."""
    bars: dict[int, Counter[str]] = defaultdict(Counter)
    for state, bar, count, *_ in spread:
        bars[bar][state] = count
    low, high = max(min(bars) - 4, 0), min(max(bars) + 4, len(edges) - 1)
    top, ratio, shapes = max(bar.total() for bar in bars.values()), edges[1] / edges[0], []
    for bar, counts in bars.items():
        span = f"{label(edges[bar] if bar else 0)} to {label(edges[bar] * ratio)}"
        shapes.append(f"<g><title>{span}: {display.counted(counts.total(), 'task')}</title>")
        y = float(_HEIGHT)
        for state in filter(counts.get, states):
            y -= (height := max(_HEIGHT * counts[state] / top, 2))  # one in a million still shows
            box = f'x="{bar - low + 0.06}" y="{y:.1f}" width=".88" height="{height:.1f}"'
            shapes.append(f'<rect class="{state}" {box}/>')
        shapes.append("</g>")
    width = high + 1 - low
    places = ((math.log(mark / edges[low], ratio) / width, label(mark)) for mark in marks)
    ticks = [tick for tick in places if 0 <= tick[0] <= 1]
    drawing = _svg("".join(shapes), width, "Histogram")
    return _chart(drawing, ticks[:: len(ticks) // 7 + 1], _count_ticks(top))


def shares(parts: Mapping[str, float]) -> str:
    """One bar, divided among states."""
    total = sum(parts.values())
    cells = (
        f'<i class="{state}" style="width:{part / total:.2%}"></i>'
        for state, part in parts.items()
        if part
    )
    return f'<div class="shares">{"".join(cells)}</div>'


def _areas(levels: Levels, busy: Sequence[str], top: float) -> str:
    """The tallest first, so that each hides the foot of the one before."""
    present = levels["present"]
    layers = [
        ("queue", _sum([present, levels["queue"]])),
        ("unrecorded", present),
        ("idle", [a - b for a, b in zip(present, levels.get("unrecorded", _NOTHING), strict=True)]),
    ]
    stack = [state for state in busy if state in levels]
    while stack:
        layers.append((stack[-1], _sum(levels[state] for state in stack)))
        stack.pop()
    paths = []
    for state, values in layers:
        heights = (round(_HEIGHT * (1 - min(max(value / top, 0), 1))) for value in values)
        outline = "".join(f"V{y}h{len(list(run))}" for y, run in groupby(heights))
        paths.append(f'<path class="{state}" d="M0 {_HEIGHT}{outline}V{_HEIGHT}z"/>')
    return "".join(paths)


def _marks(kind: str, counts: Sequence[int], length: int) -> str:
    strokes = "".join(f"M{step}.5 0v{length}" for step, count in enumerate(counts) if count)
    return f'<path class="{kind}" d="{strokes}"/>' if strokes else ""


def _svg(shapes: str, width: int, name: str) -> str:
    return (
        f'<svg viewBox="0 0 {width} {_HEIGHT}" preserveAspectRatio="none" role="img" '
        f'aria-label="{text(name)}">{shapes}</svg>'
    )


def _chart(drawing: str, across: Ticks, upward: Ticks, style: str = "") -> str:
    labels = [f'<b class="x" style="left:{at:.2%}">{name}</b>' for at, name in across]
    labels += [f'<b class="y" style="bottom:{at:.2%}">{name}</b>' for at, name in upward]
    return f'<div class="chart" style="{style}">{drawing}{"".join(labels)}</div>'


def _time_ticks(seconds: float) -> Ticks:
    unit, name = _unit(seconds / 3, _TIME_UNITS)
    step = _round_step(seconds / unit / 9)
    count = int(seconds / unit / step) + 1
    return [(n * step * unit / seconds, f"{n * step:g} {name}") for n in range(count)]


def _count_ticks(top: float) -> Ticks:
    step = int(_round_step(max(top / 4, 1)))
    return [(count / top, f"{count:,}") for count in range(0, int(top + 0.01) + 1, step)]


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)


def _unit(value: float, units: Sequence[tuple[float, str]]) -> tuple[float, str]:
    return next((unit for unit in units if value >= unit[0] * 0.9995), units[-1])


def _in_units(value: float, units: Sequence[tuple[float, str]]) -> str:
    unit, name = _unit(value, units)
    return f"{float(f'{value / unit:.3g}'):,g} {name}" if value else "0"


def _peak(levels: Levels) -> float:
    return max(1, *_sum([levels["present"], levels["queue"]]))


def _sum(series: Iterable[Sequence[float]]) -> list[float]:
    return [sum(values) for values in zip(*series, strict=True)]
