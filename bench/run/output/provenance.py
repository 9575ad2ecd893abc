"""Records what it takes to tell later where a number came from."""

import json
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from bench.core.command import program_words
from bench.run.output.store import short_path
from rlsweep.version import __version__

_ROOT = Path(__file__).resolve().parents[3]


def launch_provenance(argv: Sequence[str]) -> dict[str, Any]:
    return {
        "command": shlex.join([*program_words(argv), *argv[1:]]),
        "executable": executable_of(argv),
        "platform": platform.platform(),
        **_own_revision(),
    }


def executable_of(argv: Sequence[str]) -> str:
    """Returns the program's path in this environment, which need not be the one on PATH."""
    program, python = program_words(argv)[0], Path(sys.executable)
    path = python if program == "python" else python.with_name(program)
    return str(short_path(path)) if path.exists() else program


def _own_revision() -> dict[str, Any]:
    """Finds rlsweep's commit in its checkout, or in pip's record of a git URL."""
    revision: dict[str, Any] = {"rlsweep": __version__, "git_commit": None, "git_dirty": None}
    with suppress(metadata.PackageNotFoundError):
        distribution = metadata.distribution("rlsweep")
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        revision["git_commit"] = origin.get("vcs_info", {}).get("commit_id")
    # Only its own .git: an environment may lie inside another project's repository.
    if (_ROOT / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            revision["git_commit"] = _git("rev-parse", "HEAD")
            revision["git_dirty"] = bool(_git("status", "--porcelain", "--untracked-files=no"))
    return revision


def _git(*arguments: str) -> str:
    command = ["git", "-C", str(_ROOT), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
