"""Says which workloads and implementations can run here, and how to install the others."""

import argparse
import re
import sys
import textwrap
from functools import partial

from bench.core.command import EXIT_FAILED, TEXT_WIDTH, command_line, parse_arguments, run_command
from bench.core.errors import InputError
from bench.core.point import Point
from bench.run.entries import select_entries
from bench.run.messages import DeviceQuery
from bench.run.plan.compose import compose_config, composing, group_options, to_point
from bench.run.pool.probes import device_info, find_obstacles

INDENT = " " * 4


def main(argv: list[str]) -> int:
    parse_arguments(argparse.ArgumentParser(command_line("doctor"), description=__doc__), argv)
    with composing():
        points = [to_point(compose_config([f"workload={w}"])) for w in group_options("workload")]
    can_run = [_examine(point) for point in points]
    return 0 if any(can_run) else EXIT_FAILED


def _examine(point: Point) -> bool:
    workload = point.workload
    try:
        found = device_info(DeviceQuery.of(point), None)
        if found.obstacle:
            raise InputError(found.obstacle)
    except InputError as error:
        _show(f"{workload.name}: cannot run: {error}")
        return False
    device = found.device
    _show(f"{workload.name} on {device.name}, {device.memory_bytes / 2**30:.0f} GiB, {found.dtype}")
    _show(f"  with {_spell(device.versions)}")
    entries = select_entries(workload.implementations, list(workload.implementations))
    obstacles = find_obstacles(point, entries)
    width = max(len(entry.name) for entry in entries)
    for entry in entries:
        obstacle = obstacles[entry.name]
        state = (
            f"unavailable  {obstacle}" if obstacle else f"ready        {_spell(entry.versions())}"
        )
        _show(f"  {entry.name:{width}}  {state}")
    return not all(obstacles.values())


def _show(line: str) -> None:
    """Wraps a long line. Its install command gets lines of its own, which a shell can take."""
    wrap = partial(textwrap.wrap, subsequent_indent=INDENT, break_on_hyphens=False)
    parts = re.fullmatch(r"(.*:) ((?:pip|python) .*)", line) if len(line) > TEXT_WIDTH else None
    print(*wrap(parts[1] if parts else line, TEXT_WIDTH), sep="\n", flush=True)
    if parts:
        command = wrap(parts[2], TEXT_WIDTH - 2, initial_indent=INDENT, break_long_words=False)
        print(*command, sep=" \\\n", flush=True)


def _spell(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
