"""Tells whether two runs measured the same code.

A row's sources are the files and folders whose code it ran, each with a digest of its contents.
Its `code` is a digest of those digests, so it is the same in every copy of a project.
"""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from bench.core.files import short_digest

OWN_PACKAGES = ("bench", "rlsweep")
# Even in a source build, their versions stand for them: what they import varies with their caches.
FRAMEWORKS = ("torch", "triton", "jax")
# These check and time every row. Planning and reporting cannot change a measurement.
MEASURING_FOLDERS = ("core", "backends", "run/worker")
BENCH = Path(__file__).resolve().parents[1]

Sources = dict[str, str]  # a digest, by the path under `sys.path`, or else by the absolute path


def is_local(module: str, file: str) -> bool:
    """Local code can change without a new version, so it is followed import by import."""
    package = module.partition(".")[0]
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return package in OWN_PACKAGES or not (
        is_installed or package in FRAMEWORKS or package in sys.stdlib_module_names
    )


def fixed_sources(targets: Iterable[str]) -> Sources:
    """Returns what is known before a row runs: the harness, and its targets' installed packages."""
    places = [BENCH / folder for folder in MEASURING_FOLDERS]
    for top_module in sorted({target.partition(".")[0] for target in targets}):
        places += _installed_places(top_module)
    return {source_name(place): digest_of(place) for place in places}


def with_imports(fixed: Sources, imported: Mapping[str, str]) -> Sources:
    """Adds the files that a worker imported, which it gives by their absolute paths."""
    covered = tuple(f"{name}/" for name in fixed)
    named = {source_name(Path(file)): digest for file, digest in sorted(imported.items())}
    return fixed | {name: digest for name, digest in named.items() if not name.startswith(covered)}


def code_of(sources: Sources) -> str:
    return short_digest(" ".join(sorted(sources.values())).encode())


def changed_sources(sources: Sources) -> list[str]:
    """Returns the names of those whose contents are different now."""
    return [name for name, digest in sources.items() if digest_of(locate(name)) != digest]


def own_code() -> str:
    """Returns a digest of all of rlsweep, which every node of a launch must share."""
    return code_of({name: digest_of(BENCH.parent / name) for name in OWN_PACKAGES})


@cache  # A process goes on running what it has imported, whatever happens to the file.
def digest_of(place: Path) -> str:
    """Digests a file, or all the Python files in a folder."""
    content = b""
    for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
        with suppress(OSError):
            content += hashlib.sha256(file.read_bytes()).digest()
    return short_digest(content)


@cache
def source_name(place: Path) -> str:
    names = [str(place.relative_to(root)) for root in _roots() if place.is_relative_to(root)]
    return min((name for name in names if locate(name) == place), key=len, default=str(place))


def forget_files() -> None:
    """Lets a new launch in this process see what has changed since the last one."""
    for function in (digest_of, source_name, locate, _installed_places):
        function.cache_clear()


@cache
def locate(name: str) -> Path:
    """Finds a source as an import would."""
    return next((root / name for root in _roots() if (root / name).exists()), Path(name))


def _roots() -> list[Path]:
    return [Path(entry).resolve() for entry in sys.path]


@cache
def _installed_places(top_module: str) -> list[Path]:
    spec = None if top_module in FRAMEWORKS else find_spec(top_module)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(p).resolve() for p in places if p and not is_local(top_module, p)]
