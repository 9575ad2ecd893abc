"""Finds the local files that an implementation really imports, directly or through others.

Rows share a process, so `sys.modules` cannot tell whose import a module was. Each import that
local code makes is noted as it runs, also when it finds its module already loaded.
"""

import builtins
import importlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.run.identity import digest_of, is_local

# By the importing module's name. A forked worker inherits what its parent has noted.
_imported: defaultdict[str, set[str]] = defaultdict(set)


@contextmanager
def noting_imports() -> Iterator[None]:
    """Slows every import statement a little, so the rounds are not timed under it."""
    plain_import, plain_import_module = builtins.__import__, importlib.import_module

    def noted_import(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        module = plain_import(name, globals, locals, fromlist or (), level)
        importer = globals or sys._getframe(1).f_globals
        if _is_local(importer):
            # A package can hand out another module's names lazily, as `rlsweep` does.
            members = (getattr(module, member, None) for member in fromlist or ())
            whole = getattr(module, "__name__", name) if fromlist else name
            _imported[importer["__name__"]].update([whole, *map(_home_of, members)])
        return module

    def noted_import_module(name: str, package: str | None = None) -> ModuleType:
        module = plain_import_module(name, package)
        if _is_local(importer := sys._getframe(1).f_globals):
            _imported[importer["__name__"]].add(module.__name__)
        return module

    builtins.__import__, importlib.import_module = noted_import, noted_import_module
    try:
        yield
    finally:
        builtins.__import__, importlib.import_module = plain_import, plain_import_module


def imported_files(targets: Iterable[str]) -> dict[str, str]:
    """Returns the digests of the local files behind these dotted names, by absolute path."""
    files, seen, pending = {}, set[str](), set(targets)
    while pending:
        seen.add(name := pending.pop())
        found = {name.rpartition(".")[0], *_imported.get(name, ())}
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        if _is_local(namespace):
            # A module that was loaded from a path shows only as a global of its user.
            held = [vars(v) for v in list(namespace.values()) if type(v) is ModuleType]
            by_path = [other for other in held if other.get("__name__") not in sys.modules]
            for module in filter(_is_local, [namespace, *by_path]):
                file = Path(module["__file__"]).resolve()
                files[str(file)] = digest_of(file)
        pending |= found - seen
    return files


def _is_local(namespace: Mapping[str, Any]) -> bool:
    name, file = namespace.get("__name__"), namespace.get("__file__")
    return isinstance(name, str) and isinstance(file, str) and is_local(name, file)


def _home_of(member: object) -> str:
    is_module = isinstance(member, ModuleType)
    return str(getattr(member, "__name__" if is_module else "__module__", ""))
