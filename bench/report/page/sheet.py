"""A chapter's rows as the page's table, and its failures."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from bench.core.point import as_typed
from bench.core.result import Status
from bench.report import display
from bench.report.columns import ENERGY, INTERVAL, SPREAD, Column, column_of, measured
from bench.report.page.chapters import Chapter
from bench.report.page.looks import Look, Looks
from bench.report.pool import Pool
from bench.report.reproduce import command_of
from bench.report.rows import Contest, Row
from bench.report.runs import family_of, versions_in
from bench.report.text import counted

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
    def remarks(self) -> list[str]:
        return display.remarks(self.row, self.pool)

    def words(self, columns: list[Column]) -> dict[str, list[str]]:
        """Returns what the filter can find in it, by key."""
        name = self.row["implementation"]
        marks = {"winner": self.row["winner"], "close": self.is_close}
        details = (word.partition("=") for word in self.look.name.removeprefix(name).split())
        return {
            **{key: [value] for key, _, value in details},
            **{column.key: [as_typed(self.row.get(column.key))] for column in columns},
            "implementation": list(dict.fromkeys([name, family_of(name)])),
            "status": [self.row["status"], *filter(marks.get, marks)],
            "flags": self.flags,
        }

    @property
    def day(self) -> str:
        return self.pool[-1].origin.started[:10]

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
    return [Column(key, key, partial(_typed, key)) for key in keys]


def shared_words(chapter: Chapter) -> dict[str, list[str]]:
    """Returns the settings that all rows have, and that no column therefore shows."""
    shared = display.shared_setting(chapter.report.contests)
    return {key: [as_typed(value)] for key, value in shared.items()}


def figure_columns(chapter: Chapter) -> list[Column]:
    report = chapter.report
    keys = [
        "median_ms", INTERVAL, "speedup", "peak_memory_gib", "extra_memory_gib", "floor_ratio",
        *(key for contest in report.contests for table in contest.tables for key in table),
        *(f"{name}_ms" for c in report.contests for pool in c.pools for name in pool[-1].parts),
        *(key for key in report.metric_columns if key.endswith("_ratio")),
        SPREAD, ENERGY, "samples", "runs",
    ]  # fmt: skip
    first = report.contests[0]
    return [column_of(key, first, spans_points=True) for key in measured(keys, report.rows)]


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
