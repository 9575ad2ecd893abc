"""How every command ends on bad input, Ctrl-C or a closed pipe."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from bench.core.errors import InputError, suggest

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
EXIT_PIPE_CLOSED = 141


def run_command(command: Callable[[], int]) -> NoReturn:
    try:
        code = command()
        sys.stdout.flush()
    except InputError as error:
        print("error:", *str(error).split(), file=sys.stderr)
        code = EXIT_BAD_INPUT
    except KeyboardInterrupt:
        code = EXIT_INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        code = EXIT_PIPE_CLOSED
    sys.exit(code)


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
