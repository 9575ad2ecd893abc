"""Says what got faster or slower between two sets of results, and exits 1 on a regression."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.core.command import EXIT_FAILED, command_line, parse_arguments, run_command, warn
from bench.core.errors import InputError, require_choice
from bench.core.point import as_typed
from bench.report.gate.formats import FORMATS, Comparison, show_comparison
from bench.report.gate.match import Pair, match_rows
from bench.report.gate.verdicts import DEFAULT_THRESHOLD, Limits, judge
from bench.report.load import Warn, load_report
from bench.report.rows import Report, differing_keys
from bench.report.where import row_condition


def main(argv: list[str]) -> int:
    arguments = parse_arguments(_parser(), argv)
    require_choice("--format", arguments.format, FORMATS)
    return conclude(compare_folders(arguments.old, arguments.new, arguments), arguments)


def compare_folders(
    old_folder: Path, new_folder: Path, arguments: argparse.Namespace, warn: Warn = warn
) -> Comparison:
    limits = Limits(arguments.threshold, arguments.memory_threshold, arguments.noise_floor)
    old, new = (load_report([f], warn, owns_process=True) for f in (old_folder, new_folder))
    for expression in arguments.where:
        condition = row_condition(expression, [old, new])
        old, new = old.where(condition), new.where(condition)
    if shared := len(_result_ids(old) & _result_ids(new)):
        warn(f"OLD and NEW have {shared} of their results in common, which hides a change")

    pairs = match_rows(old, new, warn)
    if not arguments.allow_different_devices:
        _require_same_devices(old, new, pairs)
    if not arguments.allow_no_match:
        _require_a_match(pairs)
    return Comparison(judge(pairs, limits), limits)


def conclude(comparison: Comparison, arguments: argparse.Namespace) -> int:
    """Prints the comparison, and returns the exit code."""
    if arguments.format == "table":
        show_comparison(comparison)
    else:
        sys.stdout.write(FORMATS[arguments.format](comparison))
    fails = comparison.regressions or (arguments.fail_undecided and comparison.undecided)
    return EXIT_FAILED if fails else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(command_line("compare"), description=__doc__)
    add = parser.add_argument
    add("old", type=Path, metavar="OLD", help="a folder of results")
    add("new", type=Path, metavar="NEW")
    add_options(parser)
    return parser


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", type=str.lower, default="table", metavar="|".join(FORMATS))
    add("--where", action="append", default=[], metavar="EXPR", help="only these rows")
    for flag, default, meaning in (
        ("--threshold", DEFAULT_THRESHOLD, "the smallest change that counts; 0.03, or 3%%"),
        ("--memory-threshold", None, "also exit 1 where the peak memory grows by this"),
        ("--noise-floor", None, "the deviation between processes, for under 3 runs a side"),
    ):
        add(flag, type=_fraction, default=default, metavar="FRACTION", help=meaning)
    add("--allow-different-devices", action="store_true", help="match rows across devices")
    add("--allow-no-match", action="store_true", help="exit 0 where nothing can be compared")
    add("--fail-undecided", action="store_true", help="also exit 1 where it cannot tell")


def _fraction(text: str) -> float:
    number = text.strip().removesuffix("%")
    is_percent = number != text.strip()
    try:
        value = float(number.replace(",", ".")) / (100 if is_percent else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value <= (100 if is_percent else 1):
        raise argparse.ArgumentTypeError(
            f"{text} is neither a fraction from 0 to 1, such as 0.03, nor a percentage, such as 3%"
        )
    return value


def _result_ids(report: Report) -> set[str]:
    return {run.origin.id for contest in report.contests for pool in contest.pools for run in pool}


def _require_same_devices(old: Report, new: Report, pairs: Sequence[Pair]) -> None:
    before, after = ({c.setting["device"] for c in report.contests} for report in (old, new))
    if crossing := [pair for pair in pairs if pair.crosses_devices]:
        before = {pair.old.row["device"] for pair in crossing if pair.old}
        after = {pair.new.row["device"] for pair in crossing if pair.new}
    if crossing or (before and after and before.isdisjoint(after)):
        raise InputError(
            f"the devices differ: OLD ran on {', '.join(sorted(before))} and NEW on "
            f"{', '.join(sorted(after))}; --allow-different-devices compares them anyway"
        )


def _require_a_match(pairs: Sequence[Pair]) -> None:
    matched = [(pair.old, pair.new) for pair in pairs if pair.old and pair.new]
    if any(side.row["status"] == "ok" for sides in matched for side in sides):
        return
    cause = "no row that they share is ok in either"
    if not matched:
        cause = f"no row of OLD matches one of NEW{_nearest_miss(pairs)}"
    raise InputError(f"nothing to compare: {cause}; --allow-no-match lists the rows anyway")


def _nearest_miss(pairs: Sequence[Pair]) -> str:
    olds, news = (
        [side.point | {"implementation": side.row["implementation"]} for side in sides if side]
        for sides in ([pair.old for pair in pairs], [pair.new for pair in pairs])
    )
    if not (olds and news):
        return ""
    new = news[0]
    old = min(olds, key=lambda old: len(differing_keys([old, new])))
    differences = [
        f"{key} is {as_typed(old.get(key))} in OLD and {as_typed(new.get(key))} in NEW"
        for key in differing_keys([old, new])[:3]
    ]
    return f" ({', '.join(differences)})" * bool(differences)


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
