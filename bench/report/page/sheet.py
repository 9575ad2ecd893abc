"""A workload's rows as the page's table, and its failures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bench.core.point import as_typed
from bench.core.result import Status
from bench.report import display
from bench.report.page.chapters import Chapter
from bench.report.page.looks import Look, Looks
from bench.report.page.quantities import memory_of
from bench.report.pool import Pool
from bench.report.reproduce import command_of
from bench.report.rows import Contest, Row
from bench.report.runs import versions_in
from bench.report.text import counted, figure

MOST_LISTED = 3
WORST_FIRST = (
    Status.WRONG,
    Status.CRASHED,
    Status.ERROR,
    Status.TIMEOUT,
    Status.OOM,
    Status.UNAVAILABLE,
)


@dataclass(frozen=True)
class Column:
    heading: str
    key: str  # whose value sorts it
    spell: Callable[[Row], str]
    is_word: bool = False


@dataclass(frozen=True)
class Line:
    """A row, with what opens below it."""

    contest: Contest
    row: Row
    pool: Pool
    look: Look

    @property
    def is_close(self) -> bool:
        return display.ties_winner(self.contest, self.row)

    @property
    def flags(self) -> list[str]:
        return display.flags_of(self.row)

    @property
    def command(self) -> str:
        return command_of(self.pool[-1])

    @property
    def made_with(self) -> str:
        run = self.pool[-1]
        versions = versions_in(self.contest.setting | run.entry)
        commit = [f"rlsweep at {run.origin.git_commit[:10]}"] if run.origin.git_commit else []
        return ", ".join([*(f"{name} {version}" for name, version in versions.items()), *commit])

    @property
    def errors(self) -> str:
        names = {name: None for run in self.pool for name in run.errors}
        return ", ".join(f"{name.removesuffix('_error')} {self.row[name]:.2g}" for name in names)

    @property
    def samples(self) -> list[str]:
        """Of each run, in the contest's unit."""
        per_ms = self.contest.time_unit[1]
        timed = (run.samples_ms for run in self.pool if run.samples_ms)
        return [" ".join([f"{ms * per_ms:.6g}" for ms in samples]) for samples in timed]

    @property
    def kernels(self) -> tuple[list[str], display.Columns]:
        return display.kernel_table(self.contest, self.pool)


@dataclass(frozen=True)
class Failure:
    look: Look
    status: str
    reasons: list[tuple[str, str]]  # each after the points at which it struck


def lines_of(chapter: Chapter, looks: Looks) -> Iterator[Line]:
    for contest in chapter.report.contests:
        for row, pool in zip(contest.rows, contest.pools, strict=True):
            yield Line(contest, row, pool, looks.of(row))


def point_columns(chapter: Chapter) -> list[Column]:
    found = [axis for contest in chapter.report.contests if (axis := contest.setting["find_max"])]
    keys = dict.fromkeys([*chapter.swept, *found])
    return [Column(key, key, partial(_typed, key), is_word=True) for key in keys]


def figure_columns(chapter: Chapter) -> list[Column]:
    contests = chapter.report.contests
    (unit, per_ms), memory = contests[0].time_unit, memory_of(contests)

    def scaled(heading: str, key: str, factor: float = 1, digits: int = 3) -> Column:
        def spell(row: Row) -> str:
            value = row.get(key)
            return figure(value * factor, digits) if isinstance(value, int | float) else ""

        return Column(heading, key, spell)

    low, high = (scaled("", key, per_ms, 4).spell for key in ("ci_low_ms", "ci_high_ms"))
    ratios = [key for key in chapter.report.metric_columns if key.endswith("_ratio")]
    own = dict.fromkeys([*ratios, *(key for table in contests[0].tables for key in table)])
    columns = [
        scaled(f"median {unit}", "median_ms", per_ms, 4),
        Column(
            "95% interval",
            "ci_low_ms",
            lambda row: low(row) and f"{low(row)}\N{EN DASH}{high(row)}",
        ),
        scaled("speedup", "speedup"),
        scaled(memory.unit, "peak_memory_gib", memory.factor),
        scaled(memory.unit.replace("peak", "extra"), "extra_memory_gib", memory.factor),
        scaled("energy J" if per_ms == 1 else "energy mJ", display.ENERGY, per_ms),
        scaled("floor ratio", "floor_ratio"),
        *(scaled(display.heading(key), key) for key in own),
        scaled("samples", "samples", digits=1),
        scaled("runs", "runs", digits=1),
    ]
    rows = chapter.report.rows
    return [column for column in columns if any(row.get(column.key) is not None for row in rows)]


def failures_of(chapter: Chapter, looks: Looks) -> list[Failure]:
    causes: dict[tuple[Look, str], dict[str, list[Contest]]] = {}
    for line in lines_of(chapter, looks):
        if line.row["status"] != "ok":
            reasons = causes.setdefault((line.look, line.row["status"]), {})
            reasons.setdefault(line.row["reason"] or "", []).append(line.contest)
    failures = []
    for (look, status), reasons in causes.items():
        said = [(_where(chapter, contests), reason) for reason, contests in reasons.items()]
        if more := len(said[MOST_LISTED:]):
            said[MOST_LISTED:] = [("", f"The table has {counted(more, 'more reason')}.")]
        failures.append(Failure(look, status, said))
    return sorted(failures, key=lambda failure: WORST_FIRST.index(Status(failure.status)))


def _where(chapter: Chapter, contests: list[Contest]) -> str:
    if len(set(contests)) == len(chapter.report.contests):
        return "At every point:" if chapter.swept else ""
    listed = "; ".join(display.values_of(c, chapter.swept) for c in contests[:MOST_LISTED])
    more = len(contests[MOST_LISTED:])
    return f"At {listed}{f' and {more:,} more' * bool(more)}:"


def _typed(key: str, row: Row) -> str:
    return "" if row.get(key) is None else as_typed(row[key])
