"""Lets `rlsweep` reach the harness even where the name `bench` is a user's own module."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

INIT = Path(__file__).resolve().parents[1] / "bench/__init__.py"

_hidden: dict[str, ModuleType] = {}  # the harness's modules, while the name is the user's


@contextmanager
def importing_harness() -> Iterator[None]:
    """Inside, `bench` is the harness. Afterwards it is whatever it was before."""
    usual = find_spec("bench")
    if usual and Path(usual.origin or "").resolve() == INIT:
        yield
        return
    users = _swap(_hidden)
    try:
        if not _hidden:
            spec = spec_from_file_location("bench", INIT)
            assert spec and spec.loader
            sys.modules["bench"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["bench"])
        yield
    finally:
        _hidden.update(_swap(users))


def _swap(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Puts these in place of all modules under `bench`, and returns those."""
    names = [name for name in sys.modules if name.partition(".")[0] == "bench"]
    taken = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return taken
