"""A report laid out by device and workload: its sweeps and its points, each with its plots."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from bench.report import display
from bench.report.page import phase_plots, point_plots, sweep_plots
from bench.report.page.canvas import Plot
from bench.report.page.curves import Curve, find_curves, swept_keys
from bench.report.page.looks import Looks
from bench.report.page.quantities import memory_of, quantities_of
from bench.report.rows import Contest, Report, is_ranked

# For each workload on each device. A plot takes a tenth of a second and some 20 KB.
MOST_CURVES = 12
MOST_POINTS = 24

Namer = Callable[..., str]  # makes a plot's name from its parts


@dataclass(frozen=True)
class View:
    """Plots that are shown together."""

    label: str
    plots: list[Plot]


@dataclass(frozen=True)
class Chapter:
    workload: str
    device: str  # with its kind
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
    chapters, taken = report.chapters(), set[str]()
    devices = Counter(own.contests[0].setting["workload"] for own in chapters)
    for own in chapters:
        contests, setting = own.contests, own.contests[0].setting
        workload, device = setting["workload"], display.device_of(contests[0])
        name = partial(_new_name, taken, workload, setting["device"] * (devices[workload] > 1))
        swept, curves = swept_keys(contests), find_curves(contests)
        drawable = [curve for curve in curves if quantities_of(curve.contests)]
        drawn = _in_turns(drawable)[:MOST_CURVES]
        sweeps: dict[str, list[View]] = {}
        for curve in drawn:
            sweeps.setdefault(curve.keys[0], []).append(_sweep_view(curve, own, looks, name))

        ranked = [contest for contest in contests if any(map(is_ranked, contest.rows))]
        count = min(len(ranked), MOST_POINTS)
        spread = [ranked[n * (len(ranked) - 1) // max(1, count - 1)] for n in range(count)]
        on_curves = {contest for curve in drawn for contest in curve.contests}
        points = [_point_view(c, c not in on_curves, own, swept, looks, name) for c in spread]

        rivals = [(sum(map(is_ranked, contest.rows)), n) for n, contest in enumerate(spread)]
        opening = max(rivals, default=(0, 0))[1]

        omission = None
        if len(drawn) < len(drawable) or count < len(ranked):
            omission = (
                f"{workload} on {device} has plots for {len(drawn)} of its {len(drawable):,} "
                f"sweeps and {count} of its {len(ranked):,} points; --where chooses among them."
            )
        yield Chapter(workload, device, own, swept, curves, sweeps, points, opening, omission)


def _new_name(taken: set[str], *parts: str) -> str:
    """For files and ids, even where letter case does not tell them apart."""
    stem = "-".join(re.sub(r"[^\w.]+", "_", part, flags=re.ASCII) for part in parts if part)
    stem = stem.lstrip(".").lower()[:150]
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    taken.add(name := next(name for name in names if name not in taken))
    return name


def _in_turns(curves: Sequence[Curve]) -> list[Curve]:
    """So that every axis gets some."""
    by_axis: dict[str, list[Curve]] = {}
    for curve in curves:
        by_axis.setdefault(curve.keys[0], []).append(curve)
    turns = itertools.zip_longest(*by_axis.values())
    return [curve for turn in turns for curve in turn if curve]


def _sweep_view(curve: Curve, report: Report, looks: Looks, name: Namer) -> View:
    first, axis = curve.contests[0], curve.keys[0]
    held = display.values_of(first, curve.held)
    context = display.common_title(curve.contests, report.setting_columns)
    plots = [
        Plot(
            name(f"{quantity.name} by {axis}", held),
            f"{quantity.title} by {axis.rpartition('.')[2]}",
            context,
            partial(sweep_plots.draw_curve, curve, quantity, looks),
            sweep_plots.height_of(curve),
        )
        for quantity in quantities_of(curve.contests)
    ]
    return View(held, plots)


def _point_view(
    contest: Contest, has_bars: bool, report: Report, swept: list[str], looks: Looks, name: Namer
) -> View:
    where, context = (
        display.values_of(contest, swept),
        display.title(contest, report.setting_columns),
    )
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
        plots[1:1] = _phase_plots(contest, looks, name, where, context)
        if memory_of([contest]).is_in([contest]):
            draw = partial(point_plots.draw_trade_off, contest, looks)
            plots.append(Plot(name("pareto", where), "Time against memory", context, draw))
        draw = partial(point_plots.draw_samples, contest, looks)
        plots.append(Plot(name("samples", where), "Raw samples", context, draw))
    return View(where, plots)


def _phase_plots(
    contest: Contest, looks: Looks, name: Namer, where: str, context: str
) -> Iterator[Plot]:
    if split := phase_plots.rows_with_parts(contest):
        draw = partial(phase_plots.draw_times, contest, looks)
        height = phase_plots.height_of_times(split)
        yield Plot(name("phases", where), "Time by phase", context, draw, height)
    if noted := phase_plots.rows_with_moments(contest):
        draw = partial(phase_plots.draw_memory, contest, looks)
        height = phase_plots.height_of_memory(noted)
        yield Plot(name("phase_memory", where), "Memory by phase", context, draw, height)
