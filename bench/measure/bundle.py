"""Writes a call of `rlsweep.measure` as a folder for `--config-dir`: a workload and its modules.

Each function becomes a module whose text has the function's digest and imports, so a row's
identity follows it as it follows any other code.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from bench.core.errors import InputError, describe
from bench.core.files import short_digest, write_atomically
from bench.core.point import as_literal
from bench.measure.pickling import Pickled, dumps, pickled
from bench.measure.problem import Definition
from bench.measure.workload import PACKAGE

WORKLOAD = "functions"
MODULE = """\
# Written by rlsweep.measure, for a function with the digest {digest}.
import importlib
import pickle
from contextlib import suppress
from pathlib import Path

for name in {modules}:
    with suppress(ImportError):
        importlib.import_module(name)
_value = pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes())


def build():
    return _value
"""


def write_bundle(
    parent: Path, functions: Mapping[str, Any], definition: Definition, config: dict[str, Any]
) -> Path:
    """Returns the folder. `config` is the workload's YAML file, without its implementations."""
    modules = {_module_name(name): _sent(name, value) for name, value in functions.items()}
    parts = {name: _sent(name, part) for name, part in vars(definition).items()}
    del parts["grid"]  # A wider grid is the same problem, so its stored rows still count.
    imported = sorted({module for part in parts.values() for module in part.modules})
    modules["problem"] = Pickled(dumps(definition), _joined(*parts.values()), imported)
    entries = {name: {"_target_": f"{PACKAGE}.{_module_name(name)}.build"} for name in functions}
    computed = _joined(parts["inputs"], parts["reference"])
    config["workload"] |= {"implementations": entries, "problem_digest": computed}

    text = "# @package _global_\n" + yaml.safe_dump(as_literal(config), sort_keys=False)
    files = {f"workload/{WORKLOAD}.yaml": text.encode(), f"{PACKAGE}/__init__.py": b""}
    for name, module in modules.items():
        files[f"{PACKAGE}/{name}.py"] = MODULE.format_map(vars(module)).encode()
    folder = parent / short_digest(repr(files).encode())
    files |= {f"{PACKAGE}/{name}.pickle": module.content for name, module in modules.items()}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, content)
    return folder


def _sent(name: str, value: object) -> Pickled:
    try:
        return pickled(value)
    except Exception as error:
        raise InputError(
            f"{name}: it or something that it uses cannot be sent to a worker ({describe(error)}); "
            "make that object inside the function, or in a module that it imports"
        ) from None


def _joined(*parts: Pickled) -> str:
    return short_digest(" ".join(part.digest for part in parts).encode())


def _module_name(name: str) -> str:
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)[:50]
    return f"entry_{plain}" + f"_{short_digest(name.encode())}" * (plain != name)
