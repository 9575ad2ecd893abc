"""Measures OLD and NEW in turns until it can say what changed, and exits 1 on a regression."""

import argparse
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from bench.ab.sides import Side, Statuses, open_side, run_pair
from bench.ab.versions import find_version
from bench.compare import add_options, compare_folders, conclude
from bench.core.command import command_line, exit_code_of, parse_arguments, warn
from bench.core.errors import printable, require_choice, require_range
from bench.core.point import override_key
from bench.core.result import Status
from bench.report.gate.formats import FORMATS, Comparison
from bench.run.output import store
from bench.run.pool.neighbours import announcing_use
from bench.sweep.overrides import parse_override
from bench.sweep.setting import Setting

SIDES = ("old", "new")
# More pairs of short runs tell more than a few long ones, since processes differ.
DEFAULT_MEASURE = ("measure=quick", "measure.min_samples=30")
OWN_SETTINGS = ("measure.replicates=1", "measure.energy_s=0")
LACK_OF_MEMORY = frozenset({Status.OOM, Status.CRASHED, Status.ERROR})  # It can show as any.


def main(argv: list[str]) -> int:
    arguments = parse_arguments(_parser(), argv)
    require_choice("--format", arguments.format, FORMATS)
    require_range("--budget", arguments.budget, 0)
    deadline_s = time.monotonic() + arguments.budget
    output_dir, overrides = _split_overrides(arguments.overrides)
    with ExitStack() as stack:
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="rlsweep-"))
        ).resolve()
        versions = [find_version(side, getattr(arguments, side), scratch) for side in SIDES]
        folder = store.name_launch_folder(store.require_writable(output_dir))
        order = {"id": folder.name, "overrides": overrides, "config_dir": arguments.config_dir}
        order["asks_devices"] = True
        # One starts after the other, since each measures the device's ceilings.
        sides = [
            stack.enter_context(open_side(v, folder / v.side, scratch, order)) for v in versions
        ]
        # The sides share a device on purpose, so they are one launch to any other.
        stack.enter_context(announcing_use(device for side in sides for device in side.devices))
        _say(f"Results: {store.short_path(folder)}")
        try:
            _measure(sides, folder, arguments, deadline_s)
        except KeyboardInterrupt as stop:
            kept = " ".join(str(store.short_path(folder / side)) for side in SIDES)
            _say(f"Interrupted. For what has finished: {command_line('compare')} {kept}")
            return exit_code_of(stop)
    comparison = compare_folders(folder / "old", folder / "new", arguments)
    if not any(finding.changes for finding in comparison.findings):
        warn("OLD and NEW ran the same code, with the same versions of the libraries it requires")
    return conclude(comparison, arguments)


def _measure(
    sides: Sequence[Side], folder: Path, arguments: argparse.Namespace, deadline_s: float
) -> None:
    """Runs every row once, and then adds pairs for the undecided ones while there is time."""
    pairs, apart = count(1), set[str]()  # These points' processes alternate.
    shown: dict[str, Collection[str]] = {}
    labels = {key: label for side in sides for key, (label, _) in side.points.items()}

    def run(key: str, names: Collection[str]) -> list[Statuses]:
        if shown.get(key) != names:
            shown[key] = names
            _say(f"Measuring {labels[key]}: {', '.join(sorted(names))}")
        return run_pair(sides, key, names, next(pairs), in_turns=key not in apart)

    for key in labels:
        rows = {name for side in sides if key in side.points for name in side.points[key][1]}
        if failed := _failed(run(key, rows)):
            apart.add(key)
            if sorted(_failed(run(key, set(failed)))) == sorted(failed):
                apart.remove(key)
            else:
                _say("Both sides do not fit in memory together, so their processes alternate.")
    while left := _undecided(
        compare_folders(folder / "old", folder / "new", arguments, lambda _: None)
    ):
        for key, names in left.items():
            if time.monotonic() > deadline_s:
                return
            run(key, names)


def _failed(statuses: Sequence[Statuses]) -> list[str]:
    return [name for side in statuses for name in side if side[name] in LACK_OF_MEMORY]


def _undecided(comparison: Comparison) -> dict[str, set[str]]:
    """Returns the rows that more pairs could decide, by their point's key."""
    rows: dict[str, set[str]] = {}
    for finding in comparison.findings:
        if finding.is_undecided and finding.time:
            run = finding.pair.either.pool[-1]
            rows.setdefault(" ".join(run.origin.overrides), set()).add(run.name)
    return rows


def _split_overrides(overrides: Sequence[str]) -> tuple[str, list[str]]:
    """Returns `output_dir`, and the overrides of both sides' launches."""
    output_dir, words = "outputs", list(_with_own_sweep_file(overrides))
    for word in words:
        if override_key(word) == "output_dir":
            output_dir = parse_override(word)[0].value_as_text
    has_measure = any(override_key(word).partition(".")[0] == "measure" for word in words)
    return output_dir, [*(() if has_measure else DEFAULT_MEASURE), *words, *OWN_SETTINGS]


def _with_own_sweep_file(overrides: Sequence[str]) -> Iterator[str]:
    """Both sides run the sweep file that is here, which an older revision may lack."""
    for word in overrides:
        path = Path(parse_override(word)[0].value_as_text)
        is_file = override_key(word) == "sweep" and path.is_file()
        yield Setting("sweep", str(path.absolute())).text if is_file else word


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(command_line("ab"), description=__doc__)
    add = parser.add_argument
    add("old", metavar="OLD", help="a git revision, a folder, or another environment's Python")
    add("new", metavar="NEW", help="the same; . is the working tree")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="those of a launch")
    add("--budget", type=float, default=300, metavar="SECONDS", help="for undecided rows; 300")
    add("--config-dir", "-cd", metavar="DIR", help="as for a launch, within each side's folder")
    add("-m", "--multirun", action="store_true", help="has no effect, since a,b always sweeps")
    add_options(parser)
    return parser


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)  # stdout is for the comparison
