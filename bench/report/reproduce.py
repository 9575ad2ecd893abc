"""The command that measures one row again."""

import argparse
import re
import shlex
from contextlib import suppress
from functools import lru_cache

from bench.core.point import override_key
from bench.report.runs import Run

# They say where and whether to run, and not what.
INCIDENTAL_KEYS = frozenset({"only", "output_dir", "resume", "hardware.devices"})
_BARE_NAME = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_][\w.-]*", re.ASCII | re.IGNORECASE)


def command_of(run: Run) -> str:
    """For a POSIX shell, in the folder where the launch was made."""
    overrides = [text for text in run.origin.overrides if override_key(text) not in INCIDENTAL_KEYS]
    name = run.name if _BARE_NAME.fullmatch(run.name) else _hydra_quoted(run.name)
    return shlex.join([*program_of(run.origin.command), *overrides, f"only={name}"])


def _hydra_quoted(text: str) -> str:
    return '"' + re.sub(r'(\\*)("|$)', lambda m: m[1] * 2 + '\\"' * len(m[2]), text) + '"'


@lru_cache(256)
def program_of(command: str) -> tuple[str, ...]:
    """Returns a command's program, with the one flag that a point's overrides depend on."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--config-dir", "-cd")
    with suppress(argparse.ArgumentError, ValueError):
        first, *rest = shlex.split(command)
        program = [first, *rest[: first == "python"]]
        folder = parser.parse_known_args(rest)[0].config_dir
        return (*program, "--config-dir", folder) if folder else tuple(program)
    return ("rlsweep",)
