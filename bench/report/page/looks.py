"""One colour and marker for each implementation, throughout a report."""

import itertools
from dataclasses import dataclass

from bench.report import display
from bench.report.rows import Report, Row

# The first seven stay apart under the common colour blindnesses; markers tell the rest.
COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#30343b", "#7b4fd1",
    "#8c5a2b", "#8a9a00", "#c2185b", "#00838f", "#8d96a5", "#1a237e", "#f07f6e", "#1b5e20",
)  # fmt: skip
MARKERS = "osD^vP*<>hp"


@dataclass(frozen=True)
class Look:
    name: str  # the row's, with what tells it from its namesakes
    colour: str
    marker: str


class Looks:
    """Rivals differ in colour while there are enough, and an implementation's rows in marker."""

    def __init__(self, report: Report) -> None:
        self._report = report
        workloads: dict[str, set[str]] = {}
        for workload, name in report.entry_columns:
            workloads.setdefault(name, set()).add(workload)
        self._numbers: dict[str, int] = {}
        taken: dict[str, set[int]] = {}
        plotted = {row["implementation"] for row in report.rows if row["status"] == "ok"}
        for name in sorted(workloads, key=lambda n: (n not in plotted, -len(workloads[n]), n)):
            rivals = [taken.setdefault(workload, set()) for workload in workloads[name]]
            free = (n for n in itertools.count() if not any(n in numbers for numbers in rivals))
            number = self._numbers[name] = next(free)
            for numbers in rivals:
                numbers.add(number)
        self._namesakes: dict[tuple[str, str], dict[str, Look]] = {}

    def of(self, row: Row) -> Look:
        name, number = display.row_name(self._report, row), self._numbers[row["implementation"]]
        known = self._namesakes.setdefault((row["workload"], row["implementation"]), {})
        if name not in known:
            marker = MARKERS[(number + len(known)) % len(MARKERS)]
            known[name] = Look(name, COLOURS[number % len(COLOURS)], marker)
        return known[name]
