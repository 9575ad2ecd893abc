"""The command line of `rlsweep` and `launch.py`."""

import argparse
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from bench.core.command import EXIT_FAILED, EXIT_INTERRUPTED, parse_arguments, run_command
from bench.core.errors import InputError
from bench.run.compose import CONF_DIR, CONFIG_NAME, HYDRA_VERSION
from bench.run.plan import Planned, label_points, plan_points

# Hydra's flags that print something and run nothing.
QUERIES = ("help", "hydra_help", "cfg", "info", "shell_completion")
MODES = ("run", "multirun", "cfg", "info", "shell_completion")
UNSUPPORTED = ("config_path", "config_name", "experimental_rerun")


class _Abort(BaseException):
    """Carries an error past Hydra, which would print a traceback and start the next point."""


def main() -> NoReturn:
    run_command(lambda: _launch(list(sys.argv)))


def _launch(argv: list[str]) -> int:
    arguments = parse_arguments(get_args_parser(), argv[1:])
    for name in UNSUPPORTED:
        if getattr(arguments, name):
            raise InputError(f"--{name.replace('_', '-')}: is not supported; use --config-dir")
    # Hydra's own parser wants the overrides in one run, with no flag among them.
    flags = [word for word in argv[1:] if word not in arguments.overrides]
    sys.argv = [argv[0], *arguments.overrides, *flags]

    modes = [f"--{name.replace('_', '-')}" for name in MODES if getattr(arguments, name)]
    if arguments.help or arguments.hydra_help:
        sys.argv = [argv[0], *flags]
    elif len(modes) > 1:
        raise InputError(f"{' and '.join(modes)}: give only one of them")
    elif arguments.resolve and not arguments.cfg:
        raise InputError("--resolve: needs --cfg job")

    if any(getattr(arguments, name) for name in QUERIES):
        if arguments.cfg or arguments.info:
            plan_points(_overrides(arguments), multirun=False)
        _run_hydra(lambda config: None, Path("outputs"))
        return 0
    plan = plan_points(_overrides(arguments), arguments.multirun)
    return _list_points(plan) if plan[0].point.dry_run else _run_points(plan, argv)


def _overrides(arguments: argparse.Namespace) -> list[str]:
    if not arguments.config_dir:
        return list(arguments.overrides)
    folder = Path(arguments.config_dir).absolute()
    if not folder.is_dir():
        raise InputError(f"--config-dir {arguments.config_dir}: no such folder")
    quoted = str(folder).replace("'", "\\'")
    return [f"hydra.searchpath=['file://{quoted}']", *arguments.overrides]


def _list_points(plan: Sequence[Planned]) -> int:
    labels = label_points([planned.point for planned in plan])
    for planned, label in zip(plan, labels, strict=True):
        print(f"{label}: {', '.join(entry.name for entry in planned.entries)}")
    return 0


def _run_points(plan: Sequence[Planned], argv: list[str]) -> int:
    # pandas and rich would take most of the time that --help and bad input need.
    from bench.run.launch import Launch
    from bench.run.provenance import launch_provenance, program_words

    launch = Launch(plan, launch_provenance(argv))
    launch.announce(shlex.join(program_words(argv)))

    def run_job(config: DictConfig) -> None:
        try:
            launch.run_point(HydraConfig.get().job.num if len(plan) > 1 else 0)
        except Exception as error:
            raise _Abort from error

    try:
        with launch.progress.showing():
            _run_hydra(run_job, launch.folder)
    except KeyboardInterrupt:
        launch.summarise()
        print("Interrupted; the finished rows are saved.", file=sys.stderr)
        return EXIT_INTERRUPTED
    except _Abort as abort:
        error = abort.__cause__
        if not isinstance(error, OSError) or isinstance(error, BrokenPipeError):
            raise error or abort from None
        launch.summarise()
        print(f"error: stopped, unable to write in {launch.folder}: {error}", file=sys.stderr)
        return EXIT_FAILED
    return launch.summarise()


def _run_hydra(job: Callable[[DictConfig], None], folder: Path) -> None:
    OmegaConf.register_new_resolver("launch_dir", lambda: str(folder), replace=True)
    hydra.main(str(CONF_DIR), CONFIG_NAME, HYDRA_VERSION)(job)()
