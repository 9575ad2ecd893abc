"""Ends a launch with its table, failures and exit code, read back from the results on disk."""

import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.core.command import EXIT_FAILED, command_line, program_words, warn
from bench.core.point import override_key
from bench.core.result import FAILURES, Result, Status
from bench.report.load import each_result
from bench.report.reproduce import program_of
from bench.report.rows import build_report
from bench.report.runs import family_of
from bench.report.table import show_table
from bench.run.output.progress import say
from bench.run.output.provenance import executable_of
from bench.run.output.store import LOG_FILE, short_path

REPORT_FILE = "report.html"
MAX_TABLE_RESULTS = 200  # More would scroll out of sight, and all be held in memory.


@dataclass
class Summary:
    folder: Path  # the launch's
    argv: Sequence[str]
    check_sweeps: Mapping[str, str | None]  # by workload
    is_stored: bool
    earlier: Mapping[Path, Collection[str]] = field(default_factory=dict)  # rows that resume kept
    unfinished: list[str] = field(default_factory=list)  # a line for each such point

    def finish(self) -> int:
        """Prints the summary of a launch that reached its end, and returns the exit code."""
        if self.unfinished:
            return self.stop("Some points did not finish.", EXIT_FAILED)
        return self._show()

    def stop(self, cause: str, code: int) -> int:
        """Prints what was saved and how to go on, and returns `code`."""
        if not self.is_stored:
            return code
        with suppress(OSError):  # stdout may be a file on the disk that is full
            if self.folder.exists():
                self._show(is_whole=False)
            for line in self.unfinished:
                say(line)
        words = [word for word in self.argv[1:] if override_key(word) != "resume"]
        command = shlex.join([*program_words(self.argv), *words, "resume=true"])
        with suppress(OSError):
            print(f"{cause} To resume: {command}", file=sys.stderr)
        return code

    def _show(self, is_whole: bool = True) -> int:
        shown: list[Result] = []
        statuses: Counter[Status] = Counter()
        failures, failed, advice = [], False, None
        for count, (file, result) in enumerate(self.results(), 1):
            shown = [*shown, result] if count <= MAX_TABLE_RESULTS else []
            outcomes = result.implementations.values()
            advice = advice or self._advice(result)
            statuses.update(outcome.status for outcome in outcomes)
            if failing := [outcome for outcome in outcomes if outcome.status in FAILURES]:
                failed |= any(not outcome.known_issue for outcome in failing)
                names = ", ".join(
                    f"{row.name} ({row.status}{', a known issue' * bool(row.known_issue)})"
                    for row in failing
                )
                log = f" Log: {short_path(file.with_name(LOG_FILE))}" * self.is_stored
                failures.append(f"Failed: {names}.{log}")

        say("")
        if shown:
            show_table(build_report(shown))
        elif statuses:
            tally = ", ".join(f"{number} {status}" for status, number in statuses.most_common())
            table = f"{command_line('aggregate')} {short_path(self.folder.parent)}"
            say(f"Rows: {tally}." + f" For the table: {table}" * self.is_stored)
        for line in filter(None, [advice, *failures]):
            say(line)
        if is_whole and set(statuses) == {Status.UNAVAILABLE}:
            failed = True
            say(f"Nothing could run here; {command_line('doctor')} says what can.")
        where = short_path(self.folder.parent if self.earlier else self.folder)
        say(f"Results: {where}" if self.is_stored else "debug=true stores nothing.")
        if self.is_stored and statuses:
            say(f"For a report with plots: {_report_command(where)}")
        return EXIT_FAILED if failed else 0

    def _advice(self, result: Result) -> str | None:
        """Offers the workload's check sweep if a user's own entry has passed."""
        sweep = self.check_sweeps.get(result.point["workload"])
        rows = result.implementations.values()
        own = [row for row in rows if not row.entry["_target_"].startswith("bench.")]
        passed = [family_of(row.name) for row in own if row.status == Status.OK]
        if not (sweep and passed) or f"sweep={sweep}" in self.argv:
            return None
        key = f"workload.implementations.{passed[0]}."
        entry = [t for t in result.provenance["overrides"] if f"{override_key(t)}.".startswith(key)]
        words = [*program_of(result.provenance["command"]), f"sweep={sweep}", *entry]
        return (
            f"{passed[0]} is right at this point. To check it on settings that this point does "
            f"not use: {shlex.join([*words, f'only={passed[0]}'])}"
        )

    def results(self) -> Iterator[tuple[Path, Result]]:
        """Yields this launch's results, and the rows of earlier ones that it kept."""
        places = [place for place in (*self.earlier, self.folder) if place.exists()]
        for file, result in each_result(places, warn):
            names = self.earlier.get(file, result.implementations)
            rows = {name: row for name, row in result.implementations.items() if name in names}
            yield file, replace(result, implementations=rows)


def _report_command(folder: Path) -> str:
    """Spells it so that it runs even where this environment is not activated."""
    program, *words = shlex.split(command_line("aggregate"))
    executable = executable_of(sys.argv)
    if shutil.which(program) != str(Path(executable).absolute()):
        program = executable
    return shlex.join([program, *words, str(folder), "--output", str(folder / REPORT_FILE)])
