"""The command that measures one row again."""

import argparse
import re
import shlex
from contextlib import suppress
from functools import lru_cache

from bench.core.hardware import HARDWARE_OF_DEVICE
from bench.core.point import override_key
from bench.core.result import Status
from bench.report.runs import Run

# They say where and whether to run, and not what.
INCIDENTAL_KEYS = frozenset({"only", "output_dir", "resume", "hardware.devices"})
# Their presets can stand for all the GPUs of whichever machine they run on.
COUNTED_KEYS = ("hardware.world_size", "hardware.mesh")
_BARE_NAME = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_][\w.-]*", re.ASCII | re.IGNORECASE)


def command_of(run: Run) -> str:
    """For a POSIX shell, in the folder where the launch was made."""
    setting = run.origin.setting
    chosen = {key: setting[key] for key in COUNTED_KEYS if setting[key]}
    if setting["hardware"] in HARDWARE_OF_DEVICE.values():  # `auto` may have chosen it
        chosen = {"hardware": setting["hardware"], **chosen}
    typed = {text: override_key(text) for text in run.origin.overrides}
    if any(key == "hardware" and text != "hardware=auto" for text, key in typed.items()):
        chosen.pop("hardware", None)
    dropped = {*INCIDENTAL_KEYS, *chosen}
    overrides = [text for text in run.origin.overrides if typed[text] not in dropped]
    overrides += [f"{key}={value}" for key, value in chosen.items()]
    name = run.name if _BARE_NAME.fullmatch(run.name) else _hydra_quoted(run.name)
    program, *flags = program_of(run.origin.command)
    return shlex.join([_executable(run, program), *flags, *overrides, f"only={name}"])


def _executable(run: Run, program: str) -> str:
    """A row that ran keeps the environment that it ran in. One that did not needs its own."""
    if run.environment and (run.status == Status.UNAVAILABLE or not run.origin.executable):
        return f"{run.environment}/bin/{program}"
    return run.origin.executable or program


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
