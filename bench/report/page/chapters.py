"""A report laid out by workload: its sweeps and its points, each with its plots."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from bench.report import display
from bench.report.page import point_plots, sweep_plots
from bench.report.page.canvas import Plot
from bench.report.page.curves import Curve, find_curves, swept_keys
from bench.report.page.looks import Looks
from bench.report.page.quantities import memory_of, quantities_of
from bench.report.rows import Contest, Report, is_ranked, report_of_contests

# For each workload. A plot takes a tenth of a second and some 20 KB.
MOST_CURVES = 12
MOST_POINTS = 24


@dataclass(frozen=True)
class View:
    """Plots that are shown together."""

    label: str
    plots: list[Plot]


@dataclass(frozen=True)
class Chapter:
    workload: str
    report: Report  # of its contests alone
    swept: list[str]
    curves: list[Curve]
    sweeps: dict[str, list[View]]  # by axis
    points: list[View]
    opening_point: int  # the one to show first
    omission: str | None  # says what has no plots

    @property
    def plots(self) -> list[Plot]:
        views = itertools.chain(*self.sweeps.values(), self.points)
        return [plot for view in views for plot in view.plots]


def chapters_of(report: Report, looks: Looks) -> Iterator[Chapter]:
    by_workload: dict[str, list[Contest]] = {}
    for contest in report.contests:
        by_workload.setdefault(contest.setting["workload"], []).append(contest)
    names = _Names()
    for workload, contests in by_workload.items():
        own, swept, curves = (
            report_of_contests(contests),
            swept_keys(contests),
            find_curves(contests),
        )
        drawable = [curve for curve in curves if quantities_of(curve.contests)]
        drawn = _in_turns(drawable)[:MOST_CURVES]
        sweeps: dict[str, list[View]] = {}
        for curve in drawn:
            sweeps.setdefault(curve.keys[0], []).append(_sweep_view(curve, own, looks, names))

        ranked = [contest for contest in contests if any(map(is_ranked, contest.rows))]
        count = min(len(ranked), MOST_POINTS)
        spread = [ranked[n * (len(ranked) - 1) // max(1, count - 1)] for n in range(count)]
        on_curves = {contest for curve in drawn for contest in curve.contests}
        points = [_point_view(c, c not in on_curves, own, swept, looks, names) for c in spread]

        rivals = [(sum(map(is_ranked, contest.rows)), n) for n, contest in enumerate(spread)]
        opening = max(rivals, default=(0, 0))[1]

        omission = None
        if len(drawn) < len(drawable) or count < len(ranked):
            omission = (
                f"{workload} has plots for {len(drawn)} of its {len(drawable):,} sweeps and "
                f"{count} of its {len(ranked):,} points; --where chooses among them."
            )
        yield Chapter(workload, own, swept, curves, sweeps, points, opening, omission)


class _Names:
    """For files and ids, even where letter case does not tell them apart."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def make(self, *parts: str) -> str:
        stem = "-".join(re.sub(r"[^\w.]+", "_", part, flags=re.ASCII) for part in parts if part)
        stem = stem.lstrip(".").lower()[:150]
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name


def _in_turns(curves: Sequence[Curve]) -> list[Curve]:
    """So that every axis gets some."""
    by_axis: dict[str, list[Curve]] = {}
    for curve in curves:
        by_axis.setdefault(curve.keys[0], []).append(curve)
    turns = itertools.zip_longest(*by_axis.values())
    return [curve for turn in turns for curve in turn if curve]


def _sweep_view(curve: Curve, report: Report, looks: Looks, names: _Names) -> View:
    first, axis = curve.contests[0], curve.keys[0]
    held = display.values_of(first, curve.held)
    context = display.common_title(curve.contests, report.setting_columns)
    plots = [
        Plot(
            names.make(first.setting["workload"], f"{quantity.name} by {axis}", held),
            f"{quantity.title} by {axis.rpartition('.')[2]}",
            context,
            partial(sweep_plots.draw_curve, curve, quantity, looks),
            sweep_plots.height_of(curve),
        )
        for quantity in quantities_of(curve.contests)
    ]
    return View(held, plots)


def _point_view(
    contest: Contest, has_bars: bool, report: Report, swept: list[str], looks: Looks, names: _Names
) -> View:
    where, context = (
        display.values_of(contest, swept),
        display.title(contest, report.setting_columns),
    )
    name = partial(names.make, contest.setting["workload"])
    plots = [
        Plot(
            name(quantity.name, where),
            quantity.title,
            context,
            partial(point_plots.draw_bars, contest, quantity, looks),
            point_plots.height_of_bars(contest),
        )
        for quantity in quantities_of([contest])
        if has_bars or quantity.name in ("time", "largest")
    ]
    if not contest.setting["find_max"]:
        if memory_of([contest]).is_in([contest]):
            draw = partial(point_plots.draw_trade_off, contest, looks)
            plots.append(Plot(name("pareto", where), "Time against memory", context, draw))
        draw = partial(point_plots.draw_samples, contest, looks)
        plots.append(Plot(name("samples", where), "Raw samples", context, draw))
    return View(where, plots)
