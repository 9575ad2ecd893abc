"""Says which workloads and implementations can run here, and how to install the others."""

import argparse
import sys

from bench.core.command import EXIT_FAILED, parse_arguments, run_command
from bench.core.errors import InputError
from bench.core.point import Point
from bench.run.compose import compose_config, composing, group_options, to_point
from bench.run.entries import select_entries
from bench.run.probe import find_obstacles
from bench.run.survey import Question, survey


def main(argv: list[str]) -> int:
    parse_arguments(argparse.ArgumentParser("python -m bench.doctor", description=__doc__), argv)
    with composing():
        points = [to_point(compose_config([f"workload={w}"])) for w in group_options("workload")]
    can_run = [_examine(point) for point in points]
    return 0 if any(can_run) else EXIT_FAILED


def _examine(point: Point) -> bool:
    workload = point.workload
    try:
        found = survey(Question.of(point), None)
        if found.obstacle:
            raise InputError(found.obstacle)
    except InputError as error:
        print(f"{workload.name}: cannot run: {error}")
        return False
    device = found.device
    print(f"{workload.name} on {device.name}, {device.memory_bytes / 2**30:.0f} GiB, {found.dtype}")
    print(f"  with {_spell(device.versions)}", flush=True)
    entries = select_entries(workload.implementations, list(workload.implementations))
    obstacles = find_obstacles(point, entries)
    width = max(len(entry.name) for entry in entries)
    for entry in entries:
        obstacle = obstacles[entry.name]
        state = (
            f"unavailable  {obstacle}" if obstacle else f"ready        {_spell(entry.versions())}"
        )
        print(f"  {entry.name:{width}}  {state}".rstrip())
    return not all(obstacles.values())


def _spell(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
