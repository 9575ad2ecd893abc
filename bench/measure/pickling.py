"""Pickles a user's functions for the workers, and digests them for a row's identity."""

import dis
import hashlib
import io
import linecache
import marshal
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pkgutil import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from bench.backends.torch.private import compile_arguments
from bench.core.files import short_digest
from bench.run.identity import OWN_PACKAGES, is_local

TRITON_OPTIONS = (
    "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata",
)  # fmt: skip
# cloudpickle gives a function these globals beside those that it uses.
PLACE_GLOBALS = frozenset({"__name__", "__package__", "__path__", "__file__"})


@dataclass(frozen=True)
class Pickled:
    content: bytes
    digest: str  # the same in every run of the same code, as the content is not
    modules: list[str]  # the local modules that it names, and whose code it therefore lacks


def dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def pickled(value: object) -> Pickled:
    content, canonical = dumps(value), io.BytesIO()
    (digester := _Digester(canonical)).dump(value)
    digest = short_digest(canonical.getvalue())
    return Pickled(content, digest, sorted(filter(_is_users, digester.modules)))


@contextmanager
def sending_by_value(caller: str) -> Iterator[None]:
    """Sends the code itself of modules that a worker cannot import, and of the calling module.

    Importing the caller could call `measure` again, or run a whole script.
    """
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__") or ""
            is_users = file and is_local(name, file) and name.partition(".")[0] not in OWN_PACKAGES
            is_new = is_users and module.__name__ == name and name not in registered
            if is_new and (name == caller or not _is_importable(name, file)):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if compiled := compile_arguments(value):
            return partial(torch.compile, **compiled[1]), (compiled[0],)
        if isinstance(value, CodeType):  # cloudpickle may drop its file's name, which errors show.
            return marshal.loads, (marshal.dumps(value),)
        if _is_triton(value, "JITFunction", "InterpretedFunction"):
            return self._reduce_kernel(value)
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is not value:
            # Its name means another module, as a user's `bench` does while the harness is loaded.
            own = {name: item for name, item in vars(value).items() if not name.startswith("__")}
            return ModuleType, (value.__name__,), own
        return super().reducer_override(value)

    def _reduce_kernel(self, kernel: Any) -> Any:
        """Triton reads a kernel's source, which for a notebook's is only in this process."""
        options = getattr(kernel, "kwargs", None) or vars(kernel)
        options = {name: options.get(name) for name in TRITON_OPTIONS}
        return _jit, (kernel.fn, options, linecache.getlines(kernel.fn.__code__.co_filename))


class _Digester(_Pickler):
    """Leaves out what differs between runs of the same code: places, addresses and caches."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, ModuleType | FunctionType | type):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            self.modules.add(str(name))
        if isinstance(value, str):  # Whether equal texts are one object is chance.
            return re.sub(r"^[0-9a-f]{32}$", "a class's id", value).encode(errors="replace")
        if isinstance(value, CodeType):
            self.modules.update(_imports_in(value))
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, torch.Tensor):
            content = value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
            return str(value.dtype), [*value.shape], hashlib.sha256(content.numpy().data).digest()
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if type(value) is dict and "__name__" in value and value.keys() <= PLACE_GLOBALS:
            return 0
        return None

    def reducer_override(self, value: Any) -> Any:
        if _is_triton(value, "Autotuner"):
            return tuple, ([value.fn, value.configs, value.keys],)
        return super().reducer_override(value)

    def _reduce_kernel(self, kernel: Any) -> Any:
        return _jit, (*super()._reduce_kernel(kernel)[1][:2], kernel.fn.__annotations__)


def _jit(function: FunctionType, options: dict[str, Any], lines: list[str]) -> Any:
    file = function.__code__.co_filename
    linecache.cache[file] = (0, None, lines, file)  # With no time, it is never found stale.
    jit: Callable[..., Any] = resolve_name("triton.jit")
    return jit(function, **options)


def _is_triton(value: object, *kinds: str) -> bool:
    return type(value).__name__ in kinds and type(value).__module__.startswith("triton.")


def _imports_in(code: CodeType) -> Iterator[str]:
    """Yields the modules that a function's own import statements may load."""
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield (module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"


def _is_importable(name: str, file: str) -> bool:
    """Whether a new Python would find this file under this name. pytest's modules may not be."""
    path = None
    for depth in range(name.count(".") + 1):
        part = name.rsplit(".", name.count(".") - depth)[0]
        specs = (finder.find_spec(part, path) for finder in _finders())
        if not (spec := next(filter(None, specs), None)):
            return False
        path = list(spec.submodule_search_locations or ())
    return spec is not None and spec.origin == file


def _finders() -> list[Any]:
    """Leaves out pytest's, which a worker lacks, and keeps those of editable installs."""
    return [PathFinder, *(finder for finder in sys.meta_path if isinstance(finder, type))]


def _is_users(name: str) -> bool:
    """Whether a worker imports this module from a file that can change."""
    package, by_value = name.partition(".")[0], cloudpickle.list_registry_pickle_by_value()
    if package in ("", "None", "__main__", "bench") or name in by_value:
        return False
    module = sys.modules.get(package)
    spec = getattr(module, "__spec__", None) if module else find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and is_local(package, place) for place in places)
