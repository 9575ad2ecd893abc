"""Measures how far rlsweep's times and its gate can be trusted on this machine."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from itertools import chain
from pathlib import Path

from bench.core.command import (
    EXIT_FAILED,
    EXIT_SIGNALLED,
    command_line,
    parse_arguments,
    run_command,
    warn,
)
from bench.core.errors import InputError, require_choice, require_range
from bench.core.point import override_key
from bench.report import calibration, grid
from bench.report.calibration import TWINS, Section
from bench.report.load import load_report
from bench.report.rows import Report
from bench.run.cli import launch
from bench.run.messages import DeviceQuery
from bench.run.output import store
from bench.run.plan import Planned, plan_points
from bench.run.pool.probes import device_info
from bench.sweep.setting import Setting

PARTS = ("timers", "noise")
OWN_KEYS = ("sweep", "output_dir", "resume", "dry_run", "debug", "find_max", "measure.replicates")


class _Stopped(Exception):
    """A launch did not end well, and has said why. Holds the exit code."""


def main(argv: list[str]) -> int:
    arguments = parse_arguments(_parser(), argv)
    require_range("--runs", arguments.runs, 2, 2000)
    parts = [arguments.part] if arguments.part else PARTS
    require_choice("--part", parts[0], PARTS)
    if taken := [key for key in map(override_key, arguments.overrides) if key in OWN_KEYS]:
        raise InputError(f"{taken[0]}: the calibration sets it; see --help")
    (planned,) = plan_points(arguments.overrides, multirun=False)
    folder = store.name_launch_folder(store.require_writable(arguments.output_dir))

    sections: list[Section] = []
    try:
        if "timers" in parts:
            sections.append(_timers(planned, folder / "timers"))
        if "noise" in parts:
            sections += _noise(planned, arguments.runs, folder)
    except _Stopped as stop:
        return int(stop.args[0])
    finally:
        grid.show(line for section in sections for line in _lines(section))
    return 0 if {section.is_met for section in sections} - {None} == {True} else EXIT_FAILED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(command_line("calibrate"), description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="the point whose noise is measured")
    add("--runs", type=int, default=40, help="fresh processes; 40 by default")
    add("--part", type=str.lower, metavar="|".join(PARTS), help="by default both")
    add("--output-dir", default="calibration", metavar="DIR")
    return parser


def _timers(planned: Planned, folder: Path) -> Section:
    (kernel,) = plan_points(["workload=calibration"], multirun=False)
    is_on_cpu = planned.point.hardware.device == "cpu"
    if is_on_cpu or device_info(DeviceQuery.of(kernel.point), None).device.kind != "gpu":
        return Section("Timers", {}, "Not measured: CUPTI and these timers need a CUDA GPU.", None)
    return calibration.timers(_launch(["sweep=calibration"], folder))


def _noise(planned: Planned, runs: int, folder: Path) -> list[Section]:
    """The first of `only` is entered twice, and the rest run beside it."""
    workload, only = planned.point.workload, planned.point.only
    twinned, *others = only if isinstance(only, list) else [only or workload.baseline]
    require_choice("only", twinned, workload.implementations)
    if workload.implementations[twinned].get("variants"):
        raise InputError(f"only={twinned}: has variants, and the first must be a single row")
    point = [word for word in planned.overrides if override_key(word) != "only"]
    point += [Setting("only", [*TWINS, *others]).text, "measure.energy_s=0"]

    orders = {}
    for names, count in ((TWINS, runs - runs // 2), (TWINS[::-1], runs // 2)):
        entries = [f"+{_entry(name)}=${{{_entry(twinned)}}}" for name in names]
        overrides = [*point, *entries, f"measure.replicates={count}"]
        processes = list(calibration.processes_of(_launch(overrides, folder / f"{names[0]}_first")))
        if not processes or not set(TWINS) <= set(processes[0]):
            raise InputError(f"only={twinned}: was not measured; choose another, or a smaller size")
        orders[", ".join(names)] = processes
    return [calibration.twins(orders), calibration.gate(list(chain(*orders.values())))]


def _entry(name: str) -> str:
    return f"workload.implementations.{name}"


def _launch(overrides: Sequence[str], folder: Path) -> Report:
    with redirect_stdout(sys.stderr):  # stdout is for the findings
        code = launch(["rlsweep", *overrides, Setting("output_dir", str(folder)).text])
    if code > EXIT_SIGNALLED or (code and not any(folder.glob("*/*"))):
        raise _Stopped(code)
    return load_report([folder], warn)


def _lines(section: Section) -> Iterator[grid.Line]:
    width = grid.terminal_width()
    yield from grid.paragraph(section.title, width, "bold")
    if section.columns:
        yield from grid.aligned(section.columns, width, words=["target"])
    yield from grid.paragraph(section.conclusion, width, indent="  ")
    yield grid.BLANK


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
