"""How every command is spelled, and how it ends on bad input, Ctrl-C or a closed pipe."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from bench.core.errors import InputError, printable, suggest

TEXT_WIDTH = 100
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
EXIT_PIPE_CLOSED = 141
EXIT_TERMINATED = 143


class Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a command as Ctrl-C does."""


def run_command(command: Callable[[], int]) -> NoReturn:
    try:
        with stopping_on_sigterm():
            code = command()
        sys.stdout.flush()
    except InputError as error:
        print("error:", printable(" ".join(str(error).split())), file=sys.stderr)
        code = EXIT_BAD_INPUT
    except KeyboardInterrupt as stop:
        code = exit_code_of(stop)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        code = EXIT_PIPE_CLOSED
    sys.exit(code)


def exit_code_of(stop: KeyboardInterrupt) -> int:
    return EXIT_TERMINATED if isinstance(stop, Terminated) else EXIT_INTERRUPTED


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    def stop(number: int, frame: object) -> NoReturn:
        raise Terminated

    handler = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


def program_words(argv: Sequence[str]) -> list[str]:
    """Returns the program as a user types it."""
    return ["python", argv[0]] if argv[0].endswith(".py") else [Path(argv[0]).name]


def command_line(subcommand: str = "") -> str:
    """Spells the launch or a subcommand in the form that the user started this process with."""
    if subcommand and sys.argv[0].endswith(".py"):
        return f"python -m bench.{subcommand}"
    return f"{shlex.join(program_words(sys.argv))} {subcommand}".rstrip()


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def parse_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Takes flags anywhere among the positionals, and raises InputError in place of the usage."""

    def refuse(message: str) -> NoReturn:
        raise InputError(message)

    parser.error = refuse  # type: ignore[method-assign]
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        flags = [flag for action in parser._actions for flag in action.option_strings]
        refuse(f"{unknown[0]}: unknown option; {suggest(unknown[0].partition('=')[0], flags)}")
    return arguments
