"""Real results, as launches on an H100 wrote them in format 1. Only a local path was removed."""

import json
import re
from pathlib import Path
from statistics import median

import pytest

EXAMPLES, RELEASED = Path("examples/h100"), Path(__file__).with_name("format_1_h100")
ROLLOUT_KEYS = ("model", "workload.num_prompts", "workload.prompt_len", "workload.lengths")
POINT_KEYS = (*ROLLOUT_KEYS, "workload.checkpointing")
README, FIGURES = Path("README.md").read_text(), Path("docs/figures.md").read_text()


@pytest.fixture
def folder():
    return EXAMPLES


@pytest.fixture
def rows(command, folder):
    code, out, err = command(folder, "--format", "json")
    assert (code, err) == (0, "")
    return json.loads(out)


def row_at(rows, **keys):
    (row,) = [row for row in rows if all(row[key] == value for key, value in keys.items())]
    return row


@pytest.mark.parametrize(
    ("folder", "count"), [(EXAMPLES, 12), (RELEASED, 9)], ids=["examples", "released"]
)
def test_every_stored_row_opens_whole(rows, folder, count):
    results = [json.loads(path.read_text()) for path in folder.rglob("result.json")]
    assert len(results) == count
    assert {result["format_version"] for result in results} == {1}
    assert len(rows) == sum(len(result["implementations"]) for result in results)
    varied = rows[0].keys() & POINT_KEYS
    for result in results:
        point = {key: result["point"].get(key) for key in ("workload", "seq_len", "batch_size")}
        point |= {key: result["point"][key] for key in varied if key in result["point"]}
        for name, stored in result["implementations"].items():
            row = row_at(rows, implementation=name, **point)
            assert (row["status"], row["energy_j"]) == (stored["status"], stored["energy_j"])
            if stored["status"] == "ok":
                assert row["median_ms"] == pytest.approx(median(stored["samples_ms"]))
                assert row["samples"] == len(stored["samples_ms"])
                assert row["peak_memory_gib"] == stored["peak_memory_bytes"] / 2**30


def step_cells(row):
    seconds = [f"{row[f'{part}_ms'] / 1000:.2f}" for part in ("median", "generate", "train")]
    return " | ".join([*seconds, f"{row['peak_memory_gib']:.1f}"])


def test_the_readme_quotes_the_stored_step(command):
    table = re.findall(r"^\| \**`(\w+)`[^|]*\| (.*) \|$", README, re.M)
    folder = EXAMPLES / "grpo_step_qwen2_5_1_5b_no_checkpointing"
    steps = json.loads(command(folder, "--format", "json")[1])
    assert len(table) == 3
    assert dict(table) == {row["implementation"]: step_cells(row) for row in steps}


def test_the_figures_quote_the_stored_steps(rows):
    steps = [row for row in rows if (row["workload"], row["status"]) == ("grpo_step", "ok")]
    assert len(steps) == 8
    for row in steps:
        cells = f"{step_cells(row)} | {row['samples']} |"
        assert re.search(rf"`{row['implementation']}`\** \| {re.escape(cells)}", FIGURES), cells


def test_the_figures_quote_the_stored_start_up():
    path = EXAMPLES / "grpo_step_qwen2_5_1_5b_checkpointing/result.json"
    for name, stored in json.loads(path.read_text())["implementations"].items():
        start_up_s = (stored["setup_ms"] + stored["first_call_ms"]) / 1000
        assert re.search(rf"^\| \**`{name}`.* \| {start_up_s:.1f} \|$", FIGURES, re.M), name


def test_the_figures_quote_the_stored_results(rows):
    for row in (row for row in rows if row["workload"] == "grpo_loss"):
        columns = ("median_ms", "gemm_ratio", "extra_memory_gib")
        cell = " / ".join([*(f"{row[column]:.2f}" for column in columns), f"{row['energy_j']:.1f}"])
        assert re.search(rf"^\| \**`{row['implementation']}`.* {cell} \|", FIGURES, re.M), cell
    for row in (row for row in rows if row["workload"] == "sequence_packing"):
        assert re.search(rf"`{row['implementation']}`\** \| {row['median_ms']:.0f} \|", FIGURES)


def test_the_figures_quote_the_stored_rollouts(command):
    rows = json.loads(command(EXAMPLES, "--where", "workload=rollout", "--format", "json")[1])
    assert len(rows) == 12
    for ours in (row for row in rows if row["implementation"] == "graph"):
        point = {key: ours[key] for key in ROLLOUT_KEYS}
        theirs = row_at(rows, implementation="vllm", **point)
        own_s, their_s = (row["median_ms"] / 1000 for row in (ours, theirs))
        cells = [f"{figure:.2f}" for figure in (own_s, their_s, their_s / own_s)]
        cells += [f"{row['peak_memory_gib']:.1f}" for row in (ours, theirs)]
        assert f"`{ours['workload.lengths']}` | {' | '.join(cells)} |" in FIGURES


def test_the_readmes_other_cases_are_among_the_figures():
    cases = re.findall(r"\| ([\d.]+) (?:s|ms|µs) \| ([\d.]+) \(`(\w+)`", README)
    assert len(cases) == 9
    tables = re.findall(r"(?:^\|.*\n)+", FIGURES, re.M)
    for ours, theirs, peer in cases:
        parts = (f"| {ours} ", f"| {theirs} ", f"`{peer}`")
        assert any(all(part in table for part in parts) for table in tables), parts
