"""Tells whether two runs measured the same code."""

import hashlib
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

DIGEST_LENGTH = 10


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
