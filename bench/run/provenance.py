"""What it takes to tell later where a number came from."""

import hashlib
import json
import platform
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[2]
DIGEST_LENGTH = 10


def program_words(argv: Sequence[str]) -> list[str]:
    """The program as a user types it."""
    return ["python", argv[0]] if argv[0].endswith(".py") else [Path(argv[0]).name]


def launch_provenance(argv: Sequence[str]) -> dict[str, Any]:
    return {
        "command": shlex.join([*program_words(argv), *argv[1:]]),
        "platform": platform.platform(),
        **_own_revision(),
    }


@cache
def source_digest(top_modules: frozenset[str]) -> str:
    """Of each module's file, or of all the Python files in a package."""
    digest = hashlib.sha256()
    for spec in filter(None, map(find_spec, sorted(top_modules))):
        folders = spec.submodule_search_locations or ()
        files = sorted(path for folder in folders for path in Path(folder).rglob("*.py"))
        for path in files or [Path(spec.origin or "")]:
            with suppress(OSError):  # built-in modules have no file
                digest.update(path.read_bytes())
    return digest.hexdigest()[:DIGEST_LENGTH]


def _own_revision() -> dict[str, Any]:
    """rlsweep's version and commit: from its checkout, or from pip's record of a git URL."""
    revision: dict[str, Any] = {"rlsweep": None, "git_commit": None, "git_dirty": None}
    with suppress(metadata.PackageNotFoundError):
        distribution = metadata.distribution("rlsweep")
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        revision["rlsweep"] = distribution.version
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
