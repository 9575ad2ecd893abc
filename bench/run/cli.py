"""The command line of `rlsweep` and `launch.py`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import hydra

from bench.core.command import parse_arguments, run_command
from bench.core.errors import InputError, printable
from bench.core.point import override_key
from bench.run.help import offer_sweeps, register_help_resolvers
from bench.run.plan import Planned, label_points, plan_points
from bench.run.plan.compose import CONF_DIR, CONFIG_NAME, HYDRA_VERSION, blaming_workload, composing
from bench.run.plan.hydra_jobs import name_launch_folder
from bench.run.plan.private import get_args_parser
from rlsweep.version import __version__

SUBCOMMANDS = ("ab", "aggregate", "calibrate", "compare", "doctor")  # each is a module of `bench`
MODES = ("run", "multirun", "cfg", "info", "shell_completion")
UNSUPPORTED = ("config_path", "config_name", "experimental_rerun")


def main() -> NoReturn:
    if sys.argv[1:] and sys.argv[1] in SUBCOMMANDS:
        run_command(lambda: import_module(f"bench.{sys.argv[1]}").main(sys.argv[2:]))
    run_command(lambda: launch(list(sys.argv)))


def launch(argv: list[str]) -> int:
    """Runs a whole command line, which starts with the program. Returns the exit code."""
    parser = argparse.ArgumentParser(
        add_help=False, parents=[get_args_parser()], conflict_handler="resolve"
    )
    parser.add_argument("--version", action="version", version=f"rlsweep {__version__}")
    arguments = parse_arguments(parser, argv[1:])
    flags = [word for word in argv[1:] if word not in arguments.overrides]
    _require_usable_flags(arguments)
    config_dir = _config_dir(arguments)
    register_help_resolvers()
    if arguments.help or arguments.hydra_help:
        return _ask_hydra([argv[0], *flags])
    if arguments.shell_completion:
        offer_sweeps()
        return _ask_hydra([argv[0], *arguments.overrides, *flags])

    plan = plan_points(arguments.overrides, arguments.multirun, config_dir)
    if arguments.cfg or arguments.info:
        return _ask_hydra([argv[0], *plan[0].overrides, *flags])
    if plan[0].point.dry_run:
        return _list_points(plan)
    # rich and the report would take most of the time that --help and bad input need.
    from bench.run.launch import launch as launch_plan
    from bench.run.pool.ranks.nodes import follow_node_0

    if plan[0].point.hardware.node_rank:
        return follow_node_0(plan[0].point.hardware)
    multirun = arguments.multirun or "sweep" in map(override_key, arguments.overrides)
    with composing(config_dir):
        return launch_plan(plan, argv, multirun, config_dir)


def _require_usable_flags(arguments: argparse.Namespace) -> None:
    for name in UNSUPPORTED:
        if getattr(arguments, name):
            raise InputError(f"--{name.replace('_', '-')}: is not supported; use --config-dir")
    if arguments.help or arguments.hydra_help:
        return
    modes = [f"--{name.replace('_', '-')}" for name in MODES if getattr(arguments, name)]
    if len(modes) > 1:
        raise InputError(f"{' and '.join(modes)}: give only one of them")
    if arguments.resolve and not arguments.cfg:
        raise InputError("--resolve: needs --cfg job")


def _config_dir(arguments: argparse.Namespace) -> Path | None:
    if not arguments.config_dir:
        return None
    folder = Path(arguments.config_dir).absolute()
    if not folder.is_dir():
        raise InputError(f"--config-dir {arguments.config_dir}: no such folder")
    return folder


def _ask_hydra(argv: list[str]) -> int:
    """Lets Hydra answer a flag that only prints. It needs the overrides next to each other."""
    sys.argv = argv
    name_launch_folder(Path("outputs"))
    hydra.main(str(CONF_DIR), CONFIG_NAME, HYDRA_VERSION)(lambda config: None)()
    return 0


def _list_points(plan: Sequence[Planned]) -> int:
    labels = label_points([planned.point for planned in plan])
    for planned, label in zip(plan, labels, strict=True):
        print(printable(f"{label}: {', '.join(entry.name for entry in planned.entries)}"))
        with blaming_workload(planned.point):
            lines = planned.point.workload.preview(planned.point)
        for line in lines:
            print(f"  {printable(line)}")
    return 0
