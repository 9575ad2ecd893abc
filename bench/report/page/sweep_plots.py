"""A quantity against a swept axis."""

import math
import textwrap
from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import offset_copy

from bench.core.point import as_typed
from bench.report.page.canvas import FAINT, PLOT_HEIGHT_IN, Keys, Style, key_of, label, scale
from bench.report.page.curves import Curve
from bench.report.page.looks import Look, Looks
from bench.report.page.quantities import Quantity
from bench.report.rows import Row

MOST_TICKS = 8
KEYS_IN_TICK = 3
MOST_CATEGORY_TICKS = 30
TALLEST_IN = 12
OOM_STYLE: Style = {"marker": "x", "markeredgewidth": 1.8, "markersize": 6, "linestyle": ""}
OOM_SPACING_PT = 7

Series = dict[int, Row]  # by place along the curve


def height_of(curve: Curve) -> float:
    if curve.is_numeric:
        return PLOT_HEIGHT_IN
    return min(TALLEST_IN, max(PLOT_HEIGHT_IN, 0.7 + 0.5 * len(curve.contests)))


def draw_curve(curve: Curve, quantity: Quantity, looks: Looks, axes: Axes) -> Keys:
    """Numbers run along the bottom, joined by lines. Names run down the side, and are not."""
    rows: dict[Look, Series] = {}
    for place, contest in enumerate(curve.contests):
        for row in contest.rows:
            if quantity.of(row) or row["status"] == "oom":
                rows.setdefault(looks.of(row), {})[place] = row
    rows = dict(sorted(rows.items(), key=lambda pair: pair[0].name))
    (_draw_lines if curve.is_numeric else _draw_dots)(curve, quantity, rows, axes)

    shown = [row for series in rows.values() for row in series.values()]
    values = [end for row in shown for end in quantity.interval(row)] + [quantity.limit or 0]
    scale(axes, axes.yaxis if curve.is_numeric else axes.xaxis, values, quantity.unit)
    keys = [key_of(look, curve.is_numeric) for look in rows]
    if any(row["status"] == "oom" for row in shown):
        keys.append((Line2D([], [], color=FAINT, **OOM_STYLE), "out of memory"))
    if quantity.limit:
        rule = axes.axhline if curve.is_numeric else axes.axvline
        keys.append((rule(quantity.limit, color=FAINT, linestyle="--", linewidth=1), "the floor"))
    return keys


def _draw_lines(curve: Curve, quantity: Quantity, rows: dict[Look, Series], axes: Axes) -> None:
    xs = curve.values
    for look, series in rows.items():
        ys = [
            (place in series and quantity.of(series[place])) or math.nan for place in range(len(xs))
        ]
        axes.plot(xs, ys, color=look.colour, marker=look.marker)
        measured = {xs[place]: row for place, row in series.items() if quantity.of(row)}
        if measured and quantity.has_interval:
            lows, highs = zip(*map(quantity.interval, measured.values()), strict=True)
            axes.vlines(list(measured), lows, highs, color=look.colour, linewidth=1.2)
    for place, x in enumerate(xs):
        failed = [look for look, series in rows.items() if _is_oom(series, place)]
        for number, look in enumerate(failed):
            aside_pt = OOM_SPACING_PT * (number - (len(failed) - 1) / 2)
            figure = axes.get_figure(root=True)
            top = offset_copy(axes.get_xaxis_transform(), figure, aside_pt, units="points")
            axes.plot([x], [1], color=look.colour, transform=top, clip_on=False, **OOM_STYLE)

    if is_log := xs[0] > 0 and xs[-1] / xs[0] >= 4:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    forward = axes.xaxis.get_transform().transform
    spots = [float(spot) for spot in forward(xs)]
    margin = (spots[-1] - spots[0]) * 0.06 or 1
    axes.set_xlim(
        *axes.xaxis.get_transform().inverted().transform([spots[0] - margin, spots[-1] + margin])
    )
    places = _spaced(spots)
    axes.set_xticks([xs[place] for place in places], [_tick(curve, place) for place in places])
    axes.set_xlabel(label(", with ".join(curve.keys[:KEYS_IN_TICK]), 50) + ", log scale" * is_log)


def _draw_dots(curve: Curve, quantity: Quantity, rows: dict[Look, Series], axes: Axes) -> None:
    count = len(curve.contests)
    for number, (look, series) in enumerate(rows.items()):
        aside = 0.6 * (number - (len(rows) - 1) / 2) / len(rows)
        measured = {place + aside: row for place, row in series.items() if quantity.of(row)}
        if measured:
            xs = [quantity.of(row) or 0 for row in measured.values()]
            axes.plot(xs, list(measured), color=look.colour, marker=look.marker, linestyle="")
            lows, highs = zip(*map(quantity.interval, measured.values()), strict=True)
            axes.hlines(list(measured), lows, highs, color=look.colour, linewidth=1.2)
        if ys := [place + aside for place in series if _is_oom(series, place)]:
            edge: Style = {"transform": axes.get_yaxis_transform(), "clip_on": False}
            axes.plot([1] * len(ys), ys, color=look.colour, **edge, **OOM_STYLE)
    places = range(0, count, math.ceil(count / MOST_CATEGORY_TICKS))
    axes.set_yticks(places, [_tick(curve, place) for place in places])
    axes.set_ylim(count - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    for place in range(1, count, 2) if len(places) == count else ():
        axes.axhspan(place - 0.5, place + 0.5, color="#f5f7f9", linewidth=0, zorder=0)


def _is_oom(series: Series, place: int) -> bool:
    return place in series and series[place]["status"] == "oom"


def _spaced(spots: Sequence[float]) -> list[int]:
    """The places whose labels leave room for each other."""
    gap, places = (spots[-1] - spots[0]) / MOST_TICKS, [0]
    for place, spot in enumerate(spots):
        if spot - spots[places[-1]] >= gap > 0:
            places.append(place)
    return places


def _tick(curve: Curve, place: int) -> str:
    values = {key: curve.contests[place].setting.get(key) for key in curve.keys[:KEYS_IN_TICK]}
    if curve.is_numeric:
        return "\n".join(map(_short, values.values()))
    if len(values) == 1:
        return textwrap.fill(label(as_typed(*values.values()), 60), 20, max_lines=3)
    lines = (f"{key.rpartition('.')[2]}={as_typed(value)}" for key, value in values.items())
    return "\n".join(label(line, 24) for line in lines)


def _short(value: object) -> str:
    """As the command line takes it."""
    if isinstance(value, int) and value and value % 1024 == 0:
        return f"{value // 1024}k"
    return label(as_typed(value), 10)
