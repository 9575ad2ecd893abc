"""What docs/architecture.md promises, beyond the directions that import-linter holds."""

import ast
import inspect
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest

from bench.core.backend import BackendPackage

SOURCES = [*Path("bench").rglob("*.py"), *Path("rlsweep").rglob("*.py")]
PAGE = Path("docs/architecture.md").read_text()


@pytest.mark.parametrize("part", ["core", "run", "backends", "report", "sweep"])
def test_the_harness_names_no_workload(part):
    names = {path.stem for path in Path("conf/workload").glob("*.yaml")} - {"calibration"}
    pattern = re.compile("|".join(name.replace("_", ".") for name in names), re.IGNORECASE)
    files = [path for path in Path("bench", part).rglob("*.*") if path.suffix != ".pyc"]
    assert files and [path for path in files if pattern.search(path.read_text())] == []


def test_each_file_says_its_job():
    assert [path for path in SOURCES if not ast.get_docstring(ast.parse(path.read_text()))] == []


def test_a_librarys_private_names_are_used_only_in_its_private_module():
    libraries = "torch|dist|jax|jaxlib|hydra|omegaconf|transformers|tunix"
    private = re.compile(rf"\b({libraries})(\.\w+)*(\.| import )_(?!target_)[A-Za-z]")
    others = [path for path in SOURCES if not path.stem.endswith("private")]
    assert [str(path) for path in others if private.search(path.read_text())] == []


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_backend_package_has_only_what_the_protocol_names(framework):
    package = import_module(f"bench.backends.{framework}")
    for name, function in inspect.getmembers(package, inspect.isfunction):
        if function.__module__ == package.__name__ and not name.startswith("_"):
            declared = inspect.signature(getattr(BackendPackage, name)).parameters
            assert ["self", *inspect.signature(function).parameters] == list(declared)


def test_every_released_name_still_resolves():
    lines = Path("tests/released_names.txt").read_text().splitlines()
    for name in (line for line in lines if not line.startswith("#")):
        try:
            resolve_name(name)
        except (AttributeError, ImportError):
            # A peer's module cannot be imported without the peer, so its text has to tell.
            module, _, attribute = name.rpartition(".")
            source = Path(find_spec(module).origin).read_text()
            assert "sglang" in module or "flash" in module, name
            assert re.search(rf"^(class|def) {attribute}\b", source, re.M), name


def test_the_python_api_exists():
    rows = re.findall(r"^\|([^|]*)\|([^|]*)\|", PAGE.partition("## The Python API")[2], re.M)[2:]
    assert rows
    for place, names in rows:
        if place.strip():
            module = import_module(place.strip("` "))
        assert all(hasattr(module, name) for name in re.findall(r"`(\w+)`", names)), names
