"""A comparison as the text of each output format."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bench.core.point import as_typed
from bench.report import display, grid
from bench.report.formats import json_list
from bench.report.gate.estimate import (
    DOWN,
    FALSE_ALARM_RATE,
    FULL_FREEDOM,
    MAX_REPLICATES,
    UNDECIDED,
    UP,
    Change,
)
from bench.report.gate.verdicts import NOT_COMPARED, ONLY_NEW, ONLY_OLD, Finding, Limits
from bench.report.grid import BLANK, Line, aligned, paragraph
from bench.report.rows import Report, report_of_contests
from bench.report.text import counted, figure, markdown_text

IDENTITY = ("workload", "model", "hardware", "device", "implementation")
AXES = ("seq_len", "batch_size", "dtype")
WORDS = ("implementation", "time", "memory", "notes")
STYLES = {"faster": "green", "mended": "green", "same": "", "undecided": "yellow"}
CHANGES_SHOWN = 20
WIDEST_SHOWN = 1000


@dataclass(frozen=True)
class Comparison:
    findings: list[Finding]
    limits: Limits

    @property
    def regressions(self) -> int:
        return sum(finding.is_regression for finding in self.findings)

    @property
    def undecided(self) -> int:
        return sum(finding.is_undecided for finding in self.findings)

    @cached_property
    def report(self) -> Report:
        """For what tells its points apart."""
        contests = dict.fromkeys(finding.pair.either.contest for finding in self.findings)
        return report_of_contests(list(contests))

    def by_point(self) -> dict[str, list[Finding]]:
        keys = [key for key in self.report.setting_columns if not key.startswith("versions.")]
        points: dict[str, list[Finding]] = {}
        for finding in self.findings:
            side = finding.pair.either
            title = display.title(side.contest, keys)
            title += ", cold L2" * bool(side.row["measure.cold_l2"])
            points.setdefault(title, []).append(finding)
        return points


def show_comparison(comparison: Comparison) -> None:
    grid.show(_lines(comparison, grid.terminal_width()))


def as_table(comparison: Comparison) -> str:
    return grid.plain(_lines(comparison, grid.WIDTH))


def as_markdown(comparison: Comparison) -> str:
    parts = [
        f"**{markdown_text(_headline(comparison))}**",
        *map(markdown_text, _advice(comparison)),
    ]
    for title, findings in comparison.by_point().items():
        columns = _columns(comparison, findings)
        columns["implementation"] = [
            f"**{name}** (regression)" if finding.is_regression else name
            for finding, name in zip(
                findings, map(markdown_text, columns["implementation"]), strict=True
            )
        ]
        columns["notes"] = [markdown_text(finding.reason or "") for finding in findings]
        parts += [f"### {markdown_text(title)}", grid.markdown_table(columns, WORDS)]
    return "\n\n".join([*parts, *map(markdown_text, _footnotes(comparison))]) + "\n"


def as_json(comparison: Comparison) -> str:
    report = comparison.report
    entry_columns = [key for keys in report.entry_columns.values() for key in keys]
    keys = dict.fromkeys([*IDENTITY, *AXES, *report.setting_columns, *entry_columns])
    return json_list(_record(finding, list(keys)) for finding in comparison.findings)


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "table": as_table,
    "markdown": as_markdown,
    "json": as_json,
}


def _record(finding: Finding, keys: Sequence[str]) -> dict[str, Any]:
    old, new, time, memory = finding.pair.old, finding.pair.new, finding.time, finding.memory
    return {
        **{key: finding.pair.either.row.get(key) for key in keys},
        "verdict": finding.verdict,
        "regression": finding.is_regression,
        "reason": finding.reason,
        "old_status": old and old.row["status"],
        "new_status": new and new.row["status"],
        "old_runs": old and old.row["runs"],
        "new_runs": new and new.row["runs"],
        "old_ms": time and time.old,
        "new_ms": time and time.new,
        **_ratio_fields("", time),
        "memory_verdict": finding.memory_verdict,
        "old_peak_gib": memory and memory.old,
        "new_peak_gib": memory and memory.new,
        **_ratio_fields("memory_", memory),
        "changes": finding.changes,
    }


def _ratio_fields(prefix: str, change: Change | None) -> dict[str, float | None]:
    return {
        f"{prefix}ratio": change.ratio if change else None,
        f"{prefix}ratio_low": change.low if change else None,
        f"{prefix}ratio_high": change.high if change else None,
        f"{prefix}replicates_needed": change.replicates if change else None,
    }


def _lines(comparison: Comparison, width: int) -> Iterator[Line]:
    for title, findings in comparison.by_point().items():
        columns = _columns(comparison, findings)
        marks = ["!" if finding.is_regression else " " for finding in findings]
        styles = ["bold red" if f.is_regression else STYLES.get(f.verdict, "dim") for f in findings]
        yield from paragraph(title, width, "bold")
        yield from aligned(columns, width, marks, styles, WORDS)
        for name, finding in zip(columns["implementation"], findings, strict=True):
            if finding.reason:
                yield from paragraph(f"{name}: {finding.reason}", width, indent="  ")
        yield BLANK
    for note in _footnotes(comparison):
        yield from paragraph(note, width, "dim")
    for note in _advice(comparison):
        yield from paragraph(note, width)
    yield from paragraph(_headline(comparison), width, "bold")


def _columns(comparison: Comparison, findings: Sequence[Finding]) -> display.Columns:
    unit, per_ms = findings[0].pair.either.contest.time_unit
    times = [finding.time for finding in findings]
    return {
        "implementation": [_name(comparison, finding) for finding in findings],
        "time": [finding.verdict.replace("_", " ") for finding in findings],
        f"old {unit}": [figure(time.old * per_ms) if time else "" for time in times],
        f"new {unit}": [figure(time.new * per_ms) if time else "" for time in times],
        "time new/old": [_ratio(time) for time in times],
        "memory": [finding.memory_verdict or "" for finding in findings],
        "peak new/old": [_ratio(finding.memory) for finding in findings],
    }


def _name(comparison: Comparison, finding: Finding) -> str:
    row = finding.pair.either.row
    keys = comparison.report.entry_columns[row["workload"], row["implementation"]]
    return display.named(row, [key for key in keys if key.startswith("entry.")])


def _ratio(change: Change | None) -> str:
    if not change:
        return ""
    interval = f"{change.low:.2f}-{change.high:.2f}" if change.high < WIDEST_SHOWN else "wide"
    return f"{change.ratio:.3f} ({interval})"


def _headline(comparison: Comparison) -> str:
    findings = comparison.findings
    verdicts = Counter(finding.verdict.replace("_", " ") for finding in findings)
    memories = Counter(filter(None, (finding.memory_verdict for finding in findings)))
    tallies = [
        f"{label}: {', '.join(f'{count} {word}' for word, count in counts.most_common())}."
        for label, counts in (("Rows", verdicts), ("Memory", memories))
        if counts
    ]
    verdict = "No regression."
    if comparison.regressions:
        verdict = f"{counted(comparison.regressions, 'regression')}."
    elif comparison.undecided:
        verdict = f"Could not tell whether {counted(comparison.undecided, 'row')} got worse."
    elif not any(finding.time for finding in findings):
        verdict = "No times could be compared."
    return " ".join([verdict, *tallies])


def _advice(comparison: Comparison) -> Iterator[str]:
    findings = comparison.findings
    for what, changes in (
        ("time", [f.time for f in findings]),
        ("memory", [f.memory for f in findings]),
    ):
        if needs := [change.replicates for change in changes if change and change.replicates]:
            which = "them all" if needs[1:] else "it"
            remedy = f"measure.replicates={max(needs)} on both sides should settle {which}"
            if max(needs) == MAX_REPLICATES:
                remedy = f"it would take {MAX_REPLICATES} replicates or more to settle {which}"
            fewer = f"; {min(needs)} should settle the clearest" * (min(needs) < max(needs))
            yield f"The {what} of {counted(len(needs), 'row')} is undecided: {remedy}{fewer}."
    if count := sum(f.verdict == UNDECIDED and bool(f.pair.paired_runs) for f in findings):
        yield f"The time of {counted(count, 'row')} is undecided: it needs a larger --budget."
    changed = [f.pair for f in findings if f.time and f.time.direction in (UP, DOWN)]
    for side, sides in (("old", [p.old for p in changed]), ("new", [p.new for p in changed])):
        if count := sum("other_processes" in display.flags_of(s.row) for s in sides if s):
            yield (
                f"Other processes used the device in the {side} runs of {counted(count, 'row')} "
                "that changed, and may be the cause; measure those again."
            )
    doubtful = [f.pair for f in findings if f.time and f.time.direction in (UP, UNDECIDED)]
    if doubtful and not any(pair.took_turns or pair.paired_runs for pair in doubtful):
        yield (
            "Old and new runs that take turns, as under rlsweep ab, would rule out a change in "
            "the machine's own speed."
        )
    for verdict, side in ((ONLY_OLD, "old"), (ONLY_NEW, "new")):
        if count := sum(finding.verdict == verdict for finding in findings):
            yield f"Unmatched: {counted(count, 'row')} that only the {side} results have."


def _footnotes(comparison: Comparison) -> Iterator[str]:
    findings, limits = comparison.findings, comparison.limits
    changes = dict.fromkeys(
        f"{key.removeprefix('versions.')} {as_typed(old)} to {as_typed(new)}"
        for finding in findings
        if finding.verdict != NOT_COMPARED or finding.memory
        for key, (old, new) in finding.changes.items()
    )
    if changes:
        more = "; and more" * (len(changes) > CHANGES_SHOWN)
        yield f"Changed: {'; '.join(list(changes)[:CHANGES_SHOWN])}{more}."
    yield (
        f"A change counts from {100 * limits.threshold:g}%. The intervals hold all the rows' "
        f"true ratios at once, with {1 - FALSE_ALARM_RATE:.0%} confidence."
    )
    runs = [
        len(finding.pair.old.pool) + len(finding.pair.new.pool)
        for finding in findings
        if finding.time and finding.pair.old and finding.pair.new and not finding.pair.paired_runs
    ]
    if few := sum(count - 2 < FULL_FREEDOM for count in runs):
        yield (
            f"For {counted(few, 'row')} with under 3 runs a side, "
            "the noise between processes is assumed, not measured."
        )
