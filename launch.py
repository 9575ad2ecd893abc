"""Runs a sweep; see `python launch.py --help`. Installed, this is the command `rlsweep`."""

from bench.run.cli import main

if __name__ == "__main__":
    main()
