"""The closing table, failures and exit code, read back from the results on disk."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from bench.core.command import EXIT_FAILED, warn
from bench.core.result import FAILURES, Result, Status
from bench.report.load import each_result
from bench.report.rows import build_report
from bench.report.table import show_table
from bench.run.store import LOG_FILE, short_path

MAX_TABLE_RESULTS = 200  # more would scroll out of sight, and all be held in memory


def summarise(
    folder: Path, earlier: Mapping[Path, Collection[str]], say: Callable[[str], None]
) -> int:
    """Of the launch in `folder`, and the rows of earlier files that it did not repeat."""
    shown: list[Result] = []
    statuses: Counter[Status] = Counter()
    failures, failed = [], False
    for count, (file, result) in enumerate(_results(folder, earlier), 1):
        shown = [*shown, result] if count <= MAX_TABLE_RESULTS else []
        outcomes = result.implementations.values()
        statuses.update(outcome.status for outcome in outcomes)
        if failing := [outcome for outcome in outcomes if outcome.status in FAILURES]:
            failed |= any(not outcome.known_issue for outcome in failing)
            names = ", ".join(
                f"{outcome.name} ({outcome.status}{', a known issue' * bool(outcome.known_issue)})"
                for outcome in failing
            )
            failures.append(f"Failed: {names}. Log: {short_path(file.with_name(LOG_FILE))}")

    say("")
    if shown:
        show_table(build_report(shown))
    elif statuses:
        tally = ", ".join(f"{number} {status}" for status, number in statuses.most_common())
        say(f"Rows: {tally}. For the table: python -m bench.aggregate {short_path(folder.parent)}")
    for line in failures:
        say(line)
    if set(statuses) == {Status.UNAVAILABLE}:
        failed = True
        say("Nothing could run here; python -m bench.doctor says what can.")
    say(f"Results: {short_path(folder.parent if earlier else folder)}")
    return EXIT_FAILED if failed else 0


def _results(
    folder: Path, earlier: Mapping[Path, Collection[str]]
) -> Iterator[tuple[Path, Result]]:
    places = [place for place in (*earlier, folder) if place.exists()]
    for file, result in each_result(places, warn):
        names = earlier.get(file, result.implementations)
        rows = {name: row for name, row in result.implementations.items() if name in names}
        yield file, replace(result, implementations=rows)
