"""What docs/architecture.md promises, beyond the directions that import-linter holds."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

PAGE = Path("docs/architecture.md").read_text()


@pytest.mark.parametrize("part", ["core", "run", "backends", "report", "sweep"])
def test_the_harness_names_no_workload(part):
    names = {path.stem for path in Path("conf/workload").glob("*.yaml")} - {"calibration"}
    pattern = re.compile("|".join(name.replace("_", ".") for name in names), re.IGNORECASE)
    files = [path for path in Path("bench", part).rglob("*.*") if path.suffix != ".pyc"]
    assert files and [path for path in files if pattern.search(path.read_text())] == []


def test_each_file_says_its_job_and_the_page_finds_the_harnesss():
    files = list(Path("bench").rglob("*.py"))
    assert [path for path in files if not ast.get_docstring(ast.parse(path.read_text()))] == []
    listed = [path for path in files if path.parent.name in ("bench", "core", "run", "report")]
    assert {path.stem for path in listed if f"`{path.stem}`" not in PAGE} == {"__init__"}


def test_the_python_api_exists():
    rows = re.findall(r"^\|([^|]*)\|([^|]*)\|", PAGE.partition("## The Python API")[2], re.M)[2:]
    assert rows
    for place, names in rows:
        if place.strip():
            module = import_module(place.strip("` "))
        assert all(hasattr(module, name) for name in re.findall(r"`(\w+)`", names)), names
