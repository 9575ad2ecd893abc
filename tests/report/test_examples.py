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


@pytest.mark.parametrize(
    ("case", "column", "point"),
    [
        ("Qwen2.5-1.5B", "decode_step_ms", {"workload": "rollout"}),
        ("OPT-6.7B", "decode_step_ms", {"workload": "generation"}),
        ("64 tokens", "median_ms", {"workload": "tp_qknorm", "batch_size": 64}),
        ("128 sequences", "median_ms", {"workload": "sequence_packing"}),
    ],
)
def test_the_readme_quotes_ours_and_the_fastest_peer(rows, case, column, point):
    cells = r".*\| ([\d.]+) (ms|µs) \| ([\d.]+) \(`(\w+)`\) \|"
    found = re.search(re.escape(case) + cells, Path("README.md").read_text())
    ours, unit, theirs, peer = found.groups()
    timed = [row for row in rows if point.items() <= row.items() and row["status"] == "ok"]
    first, second, *_ = sorted(timed, key=lambda row: row[column])
    assert first["implementation"] in ("graph", "fused", "packed")
    assert second["implementation"] == peer
    for quoted, row in ((ours, first), (theirs, second)):
        digits = len(quoted.partition(".")[2])
        assert quoted == f"{row[column] * (1000 if unit == 'µs' else 1):.{digits}f}"
