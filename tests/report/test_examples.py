"""The results in examples/ are as an H100 launch wrote them, in format 1. They are never edited."""

import json
import re
from pathlib import Path
from statistics import median

import pytest

EXAMPLES = Path("examples/h100")


@pytest.fixture
def rows(command):
    code, out, err = command(EXAMPLES, "--format", "json")
    assert (code, err) == (0, "")
    return json.loads(out)


def row_at(rows, **keys):
    (row,) = [row for row in rows if all(row[key] == value for key, value in keys.items())]
    return row


def test_every_stored_row_opens_whole(rows):
    results = [json.loads(path.read_text()) for path in EXAMPLES.rglob("result.json")]
    assert {result["format_version"] for result in results} == {1}
    assert len(rows) == sum(len(result["implementations"]) for result in results)
    for result in results:
        point = {key: result["point"].get(key) for key in ("workload", "seq_len", "batch_size")}
        for name, stored in result["implementations"].items():
            row = row_at(rows, implementation=name, **point)
            assert (row["status"], row["energy_j"]) == (stored["status"], stored["energy_j"])
            if stored["status"] == "ok":
                assert row["median_ms"] == pytest.approx(median(stored["samples_ms"]))
                assert row["samples"] == len(stored["samples_ms"])
                assert row["peak_memory_gib"] == stored["peak_memory_bytes"] / 2**30


def test_the_readme_quotes_the_stored_figures(rows):
    table = re.findall(r"^\| \**`(\w+)`[^|]*\| (.*) \|$", Path("README.md").read_text(), re.M)
    assert len(table) == 5
    for name, cells in table:
        row = row_at(rows, implementation=name, seq_len=8192)
        figures = [row[column] for column in ("median_ms", "extra_memory_gib", "gemm_ratio")]
        assert cells == " | ".join(f"{figure:.2f}" for figure in figures)
