"""Lets `python -m bench.ab` run."""

import sys

from bench.ab import main
from bench.core.command import run_command

if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
