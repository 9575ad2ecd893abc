"""What all plots share: their size, style, scales, legend and files."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench.core.errors import clipped, printable
from bench.report.page.looks import Look

WIDTH_IN = 4.7  # narrow, so that its text can be read on a phone
PLOT_HEIGHT_IN = 2.9
LEGEND_ROW_IN = 0.19
MOST_IN_LEGEND = 24
NAME_LENGTH = 46
BAR_NAME_LENGTH = 26
CONTEXT_COLUMNS = 76
LOG_FROM = 12  # the ratio of the largest value to the smallest
PNG_DPI = 200
INK, FAINT = "#22272e", "#656d78"
STYLE: dict[Any, Any] = {
    "font.size": 9.5, "text.color": INK, "text.parse_math": False, "axes.labelcolor": FAINT,
    "axes.edgecolor": "#b8bfc9", "axes.spines.top": False, "axes.spines.right": False,
    "axes.axisbelow": True, "grid.color": "#e9ecf0", "xtick.color": "#b8bfc9",
    "ytick.color": "#b8bfc9", "xtick.labelcolor": INK, "ytick.labelcolor": INK,
    "lines.linewidth": 1.6, "lines.markersize": 5, "legend.frameon": False,
    "legend.fontsize": 9, "svg.fonttype": "none",
}  # fmt: skip

Style = dict[str, Any]
Keys = list[tuple[Line2D, str]]  # of a legend


@dataclass(frozen=True)
class Plot:
    name: str  # unique in a report, and safe in a file's name
    title: str
    context: str  # what was measured, so that the picture can travel alone
    draw: Callable[[Axes], Keys]
    height_in: float = PLOT_HEIGHT_IN

    def render(self, *formats: str) -> list[bytes]:
        salt = {"svg.hashsalt": self.name}  # its ids are then repeatable, and its own
        with style.context(["default", STYLE | salt]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = self._figure()
            return [_saved(figure, name) for name in formats]

    def inline_svg(self) -> str:
        svg = self.render("svg")[0].decode()
        return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # the same in every plot

    def _figure(self) -> Figure:
        figure = Figure()
        axes = figure.add_subplot()
        keys = self.draw(axes)[:MOST_IN_LEGEND]
        context = textwrap.wrap(_safe(self.context), CONTEXT_COLUMNS, max_lines=5)
        longest = max((len(text) for _, text in keys), default=0)
        columns = 3 if longest <= 13 else 2 if longest <= 24 else 1
        footer_in = 0.14 * len(context) + 0.06
        legend_in = LEGEND_ROW_IN * -(-len(keys) // columns) + 0.05 * bool(keys)
        height_in = 0.3 + self.height_in + legend_in + footer_in
        figure.set_size_inches(WIDTH_IN, height_in)
        figure.text(0.015, 1 - 0.06 / height_in, self.title, va="top", size=11, weight="bold")
        figure.text(0.015, 0.04 / height_in, "\n".join(context), size=7, color=FAINT, va="bottom")
        if keys:
            handles, texts = zip(*keys, strict=True)
            figure.legend(
                handles, texts, loc="lower left", bbox_to_anchor=(0.005, footer_in / height_in),
                ncols=columns, borderaxespad=0, labelspacing=0.35, columnspacing=1.2,
                handletextpad=0.4, handlelength=1.6,
            )  # fmt: skip
        room = (0, (footer_in + legend_in) / height_in, 1, 1 - 0.28 / height_in)
        figure.tight_layout(pad=0.5, rect=room)
        figure.set_layout_engine("none")  # or saving would draw it twice
        return figure


def label(text: str, length: int = NAME_LENGTH) -> str:
    return clipped(_safe(text), length)


def key_of(look: Look, is_line: bool = False) -> tuple[Line2D, str]:
    line: Any = "-" if is_line else ""
    return Line2D([], [], color=look.colour, marker=look.marker, linestyle=line), label(look.name)


def scale(axes: Axes, axis: Axis, values: Iterable[float], name: str) -> None:
    """From zero, or by logarithms where the values lie far apart. Call it after drawing."""
    shown: Sequence[float] = [value for value in values if value > 0] or [1]
    is_log, letter = max(shown) / min(shown) > LOG_FROM, "x" if axis is axes.xaxis else "y"
    if is_log:
        axes.set(**{f"{letter}scale": "log", f"{letter}lim": (min(shown) / 1.4, max(shown) * 1.6)})
        steps = (1, 2, 5) if max(shown) / min(shown) < 200 else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=steps))
        axis.set_minor_locator(ticker.NullLocator())
    else:
        axes.set(**{f"{letter}lim": (0, max(shown) * 1.15)})
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    axis.set_label_text(name + ", log scale" * is_log)
    axis.grid(True)


def lay_out_bars(axes: Axes, names: Sequence[str], longest: float, unit: str) -> None:
    """Names the bars from the top down. They start at zero, since a bar's length is its value."""
    axes.set_yticks(range(len(names)), [label(name, BAR_NAME_LENGTH) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    scale(axes, axes.xaxis, [1.08 * longest], unit)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))


def write_beside(axes: Axes, text: str, x: float, y: float, **font: Any) -> None:
    axes.annotate(text, (x, y), xytext=(4, 0), textcoords="offset points", va="center", **font)


def _safe(text: str) -> str:
    """XML has no place for control characters, nor for these two."""
    return re.sub("[\ufffe\uffff]", " ", printable(text))


def _saved(figure: Figure, name: str) -> bytes:
    file = io.BytesIO()
    unstamped = dict.fromkeys(["Creator", "Date", "Format", "Type"] if name == "svg" else [])
    figure.savefig(file, format=name, dpi=PNG_DPI, metadata=unstamped)
    return file.getvalue()
