"""The rows of one contest against each other."""

import math
from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.axes import Axes

from bench.report.page.answer import FAILURE_WORDS
from bench.report.page.canvas import (
    FAINT,
    INK,
    Keys,
    Style,
    key_of,
    lay_out_bars,
    scale,
    write_beside,
)
from bench.report.page.looks import Looks
from bench.report.page.quantities import Quantity, memory_of, time_of
from bench.report.rows import Contest, Row, is_ranked

MOST_BARS = 40
MOST_MARKED_SAMPLES = 40


def bars_of(contest: Contest) -> list[Row]:
    return [row for row in contest.rows if is_ranked(row) or row["status"] == "oom"][:MOST_BARS]


def height_of_bars(contest: Contest) -> float:
    return 0.65 + 0.3 * max(4, len(bars_of(contest)))


def draw_bars(contest: Contest, quantity: Quantity, looks: Looks, axes: Axes) -> Keys:
    rows = bars_of(contest)
    for place, row in enumerate(rows):
        value, (low, high) = quantity.of(row), quantity.interval(row)
        if value:
            axes.barh(place, value, 0.62, color=looks.of(row).colour)
            axes.hlines(place, low, high, color=INK, linewidth=1.1)
        said = FAILURE_WORDS.get(row["status"], "not measured")
        if value:
            said = quantity.spell(value)
        write_beside(axes, said, high, place, color=INK if value else FAINT)
    longest = max(quantity.limit or 0, *(quantity.interval(row)[1] for row in rows))
    lay_out_bars(axes, [looks.of(row).name for row in rows], longest, quantity.unit)
    if quantity.limit:
        return [(axes.axvline(quantity.limit, color=INK, linestyle="--", linewidth=1), "the floor")]
    return []


def pareto_front(rows: Sequence[Row]) -> list[Row]:
    """Those that no other matches in both time and memory, leanest first."""
    front: list[Row] = []
    for row in sorted(rows, key=lambda row: (row["peak_memory_gib"], row["median_ms"])):
        if not front or row["median_ms"] < front[-1]["median_ms"]:
            front.append(row)
    return front


def draw_trade_off(contest: Contest, looks: Looks, axes: Axes) -> Keys:
    time, memory = time_of([contest]), memory_of([contest])
    rows = [row for row in contest.rows if memory.of(row)]
    for row in rows:
        look, x = looks.of(row), memory.of(row) or 0
        axes.plot([x, x], time.interval(row), color=look.colour, linewidth=1.2)
        axes.plot(x, time.of(row) or 0, color=look.colour, marker=look.marker, markersize=7)
    scale(axes, axes.xaxis, [memory.of(row) or 0 for row in rows], memory.unit)
    scale(axes, axes.yaxis, [end for row in rows for end in time.interval(row)], time.unit)

    xs = [memory.of(row) or 0 for row in pareto_front(rows)]
    ys = [time.of(row) or 0 for row in pareto_front(rows)]
    ring: Style = {
        "markersize": 13,
        "markerfacecolor": "none",
        "markevery": slice(1, -1),
        "zorder": 1,
    }
    (front,) = axes.step(
        [xs[0], *xs, axes.get_xlim()[1]], [axes.get_ylim()[1], *ys, ys[-1]], ":",
        where="post", color=FAINT, linewidth=1.1, marker="o", **ring,
    )  # fmt: skip
    return [*(key_of(looks.of(row)) for row in rows), (front, "Pareto front")]


def draw_samples(contest: Contest, looks: Looks, axes: Axes) -> Keys:
    """In the order in which they were taken, with a gap between processes."""
    time, keys, values, longest = time_of([contest]), [], [], 0
    for row, pool in zip(contest.rows, contest.pools, strict=True):
        if is_ranked(row):
            look, xs, ys, taken = looks.of(row), [], [], 0
            for run in pool:
                xs += [*range(taken + 1, taken + len(run.samples_ms) + 1), math.nan]
                ys += [*(ms * time.factor for ms in run.samples_ms), math.nan]
                taken += len(run.samples_ms)
            is_marked = taken <= MOST_MARKED_SAMPLES or taken == len(pool)
            marker = look.marker if is_marked else ""
            axes.plot(xs, ys, color=look.colour, linewidth=0.9, marker=marker, markersize=3)
            keys.append(key_of(look, is_line=True))
            values += ys
            longest = max(longest, taken)
    scale(axes, axes.yaxis, values, time.unit.removeprefix("median "))
    axes.set(xlabel="sample", xlim=(0, longest + 1))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    return keys
