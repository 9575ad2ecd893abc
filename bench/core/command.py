"""How every command is spelled, and how it ends on bad input, a signal or a closed pipe."""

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
EXIT_SIGNALLED = 128  # plus the signal's number, as a shell has it


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which stop a command as Ctrl-C does. It holds the signal's number."""


def run_command(command: Callable[[], int]) -> NoReturn:
    try:
        with stopping_on_signals():
            code = command()
        sys.stdout.flush()
    except InputError as error:
        print("error:", printable(" ".join(str(error).split())), file=sys.stderr)
        code = EXIT_BAD_INPUT
    except KeyboardInterrupt as stop:
        code = exit_code_of(stop)
    except BrokenPipeError:
        _discard_output(sys.stdout.fileno())  # for the flush at exit
        code = EXIT_SIGNALLED + signal.SIGPIPE
    sys.exit(code)


def exit_code_of(stop: KeyboardInterrupt) -> int:
    return EXIT_SIGNALLED + int(stop.args[0] if isinstance(stop, Terminated) else signal.SIGINT)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    def stop(number: int, frame: object) -> NoReturn:
        raise Terminated(number)

    def hang_up(number: int, frame: object) -> NoReturn:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The shell sends one, and the kernel another.
        for descriptor in (1, 2):
            try:
                os.write(descriptor, b"")
            except OSError:  # It is the terminal that has closed.
                _discard_output(descriptor)
        raise Terminated(number)

    earlier = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    signal.signal(signal.SIGTERM, stop)
    if earlier[signal.SIGHUP] != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, hang_up)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _discard_output(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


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
