"""Where the time and the memory of one call go."""

from collections.abc import Iterable
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bench.report.columns import term_of
from bench.report.page.canvas import INK, Keys, Style, label, lay_out_bars, write_beside
from bench.report.page.looks import Looks
from bench.report.page.point_plots import MOST_BARS
from bench.report.page.quantities import memory_of, time_of
from bench.report.rows import Contest, Row, is_ranked
from bench.report.text import figure, hundredths

# They are paler than the implementations' colours, so that dark text can be read on them.
COLOURS = ("#8fb8de", "#f4b183", "#a3d19b", "#d7a9d6", "#f1d77e", "#86d0cb", "#e89a9a", "#c3b091")
REST, REST_COLOUR = "outside these phases", "#d5dae1"
PEAK = "peak of the call"
SMALLEST_REST = 0.01  # of the call; less is only the timers' noise
DIGIT_WIDTH = 0.027  # as a share of the longest bar
TALLEST_IN = 12

Split = list[tuple[Row, dict[str, float]]]  # each row with its figures, by phase


def rows_with_parts(contest: Contest) -> Split:
    """Returns every ranked row with its phases' times in ms, or nothing if no row has any."""
    split = [
        (row, {name: row[f"{name}_ms"] for name in pool[-1].parts})
        for row, pool in zip(contest.rows, contest.pools, strict=True)
        if is_ranked(row)
    ][:MOST_BARS]
    return split if any(parts for _, parts in split) else []


def rows_with_moments(contest: Contest) -> Split:
    """Returns the ranked rows that noted their memory, with those notes in GiB."""
    return [
        (row, {term_of(name): row[f"{name}_gib"] for name in pool[-1].moments})
        for row, pool in zip(contest.rows, contest.pools, strict=True)
        if is_ranked(row) and pool[-1].moments and row["peak_memory_gib"]
    ][:MOST_BARS]


def height_of_times(split: Split) -> float:
    return 0.65 + 0.36 * max(4, len(split))


def height_of_memory(split: Split) -> float:
    return min(TALLEST_IN, max(1.85, 0.65 + 0.14 * sum(len(notes) + 2 for _, notes in split)))


def draw_times(contest: Contest, looks: Looks, axes: Axes) -> Keys:
    split, time = rows_with_parts(contest), time_of([contest])
    colours = _colours(contest, (name for _, parts in split for name in parts))
    longest = max(max(row["median_ms"], sum(parts.values())) for row, parts in split) * time.factor
    drawn: dict[str, str] = {}
    for place, (row, parts) in enumerate(split):
        rest_ms, left = row["median_ms"] - sum(parts.values()), 0.0
        rest = {REST: rest_ms} if rest_ms > SMALLEST_REST * row["median_ms"] else {}
        for name, ms in (parts | rest).items():
            width, drawn[name] = ms * time.factor, colours.get(name, REST_COLOUR)
            axes.barh(place, width, 0.66, left, color=drawn[name])
            if width >= DIGIT_WIDTH * longest * len(text := figure(width, 2)):
                middle: Style = {"ha": "center", "va": "center", "size": 7.5, "color": INK}
                axes.text(left + width / 2, place, text, **middle)
            left += width
        write_beside(axes, time.spell(row["median_ms"] * time.factor), left, place)
    lay_out_bars(axes, [looks.of(row).name for row, _ in split], longest, time.unit)
    return _keys(drawn)


def draw_memory(contest: Contest, looks: Looks, axes: Axes) -> Keys:
    """The bars stand side by side, since phases use the same memory and so do not add up."""
    split, memory = rows_with_moments(contest), memory_of([contest])
    colours = _colours(contest, (name for _, notes in split for name in notes))
    colours[PEAK] = REST_COLOUR
    for place, (row, notes) in enumerate(split):
        levels = notes | {PEAK: row["peak_memory_gib"]}
        height = 1 / (len(levels) + 1)
        for number, (name, gib) in enumerate(levels.items()):
            size, y = gib * memory.factor, place + height * (number + 1) - 0.5
            axes.barh(y, size, height, color=colours[name])
            write_beside(axes, hundredths(size), size, y, size=7.5)
    longest = max(max(row["peak_memory_gib"], *notes.values()) for row, notes in split)
    names = [looks.of(row).name for row, _ in split]
    lay_out_bars(axes, names, longest * memory.factor, memory.unit.removeprefix("peak "))
    return _keys(colours)


def _colours(contest: Contest, names: Iterable[str]) -> dict[str, str]:
    """A phase and its peak have one colour in both plots."""
    phases = [name for pool in contest.pools for name in pool[-1].parts]
    owners = {name: name.removesuffix(" peak").replace(" ", "_") for name in names}
    palette = dict(zip(dict.fromkeys([*phases, *owners.values()]), cycle(COLOURS)))
    return {name: palette[owner] for name, owner in owners.items()}


def _keys(colours: dict[str, str]) -> Keys:
    square: Style = {"marker": "s", "markersize": 8, "linestyle": ""}
    return [(Line2D([], [], color=colour, **square), label(n)) for n, colour in colours.items()]
