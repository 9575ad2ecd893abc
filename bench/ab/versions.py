"""Turns OLD or NEW into a folder of code and a Python, and never touches the user's checkout."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from bench.core.errors import InputError


@dataclass(frozen=True)
class Version:
    side: str  # "old" or "new"
    given: str
    python: str
    root: Path  # It stands in for `checkout`.
    checkout: Path  # the user's: the top of their repository, or else the current folder
    folder: Path  # where it runs
    commit: str | None = None


def find_version(side: str, given: str, scratch: Path) -> Version:
    """A revision's files are written under `scratch`."""
    here, path = Path.cwd().resolve(), Path(given).expanduser()
    checkout = Path(_git(here, "rev-parse", "--show-toplevel") or here)
    commit = _git(here, "rev-parse", "--verify", "--end-of-options", f"{given}^{{commit}}")
    if commit and path.exists():
        raise InputError(
            f"{given}: is both a git revision and a path; write ./{given} or {given}^0"
        )
    if commit:
        root = scratch / side
        _export(checkout, commit, root)
        folder = root / here.relative_to(checkout)
        return Version(side, given, sys.executable, root, checkout, folder, commit)
    if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        path = path / "bin/python"
    if path.is_dir():
        folder = path.resolve()
        depth = here.relative_to(checkout).parts
        is_like_here = depth and folder.parts[-len(depth) :] == depth
        root = folder.parents[len(depth) - 1] if is_like_here else folder
        return Version(side, given, sys.executable, root, checkout, folder)
    if path.is_file() and os.access(path, os.X_OK):
        return Version(side, given, str(path.absolute()), checkout, checkout, here)
    raise InputError(f"{given}: is neither a git revision, a folder nor a Python")


def _export(checkout: Path, commit: str, root: Path) -> None:
    """A clone that shares the objects leaves no trace in the repository, as a worktree would."""
    for folder, *command in (
        (checkout, "clone", "--quiet", "--shared", "--no-checkout", ".", str(root)),
        (root, "checkout", "--quiet", "--detach", commit),
    ):
        done = subprocess.run(["git", *command], cwd=str(folder), capture_output=True, text=True)
        if done.returncode:
            raise InputError(f"{commit[:10]}: git cannot check it out: {done.stderr}")


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)
    except FileNotFoundError:  # Folders and Pythons need no git.
        return None
    return None if done.returncode else done.stdout.strip()
