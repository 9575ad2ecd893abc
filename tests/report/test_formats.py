import csv
import io
import json
import re
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from bench.core.workload import PhaseWork
from tests.results import outcome, write_result

HOSTILE = "=1+1 | <b>[red]x[/red]</b> \x1b[2J\nnext"


@pytest.fixture
def folder(tmp_path):
    every_flag = ["few_samples", "not_interleaved", "other_processes", "recompiled", "throttled"]
    memory = {"peak_memory_bytes": 2**37, "extra_memory_bytes": 2**36}
    write_result(
        tmp_path / "in",
        outcome("eager", 123456, flags=every_flag, yardsticks_ms={"gemm": [7.0]}, **memory),
        outcome("fast", 5),
        outcome("close", 5.1),
        outcome("long_name_" * 12, 7),
        outcome("@bad", status="unavailable", reason=HOSTILE + " and more" * 30),
    )
    return tmp_path / "in"


def test_table_fits_and_cuts_nothing(folder, command):
    code, out, _ = command(folder)
    assert code == 0
    assert max(map(len, out.splitlines())) <= 100
    assert "…" not in out
    assert "\x1b" not in out
    for text in ("* fast ", "~ close ", "119,752-127,160", "128.0", "[red]x[/red]", "throttled: a"):
        assert text in out
    assert out.count("more") == 30


def test_markdown_keeps_text_as_text(folder, command):
    out = command(folder, "--format", "Markdown")[1]
    table = [line for line in out.splitlines() if line.startswith("|")]
    assert len(table) == 7
    assert len({line.replace("\\|", "").count("|") for line in table}) == 1
    assert "**fast** (winner)" in out
    assert "<b>" not in out.replace("\\<", "")


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_a_workloads_own_tables_and_text(tmp_path, command, form):
    described = {"phases_ms": {"decode": [6000.0]}, "metrics": {"gap": 0.125}}
    write_result(
        tmp_path,
        outcome("eager", 7000, texts=["same", HOSTILE, "same"], **described),
        outcome("other", 8000, held_memory_bytes={"after": 3 * 2**29}),
        shown={"tables": [["decode_step_ms", "absent", "gap", "after_gib"]], "show_text": True},
        phases={"decode": PhaseWork(flops=1, bytes_moved=2, steps=4)},
    )
    out = command(tmp_path, "--format", form)[1]
    assert re.search(r"eager[ |]+1,500[ |]+0\.1250", out)
    assert re.search(r"other[ |]+1\.50\b", out)
    assert "absent" not in out
    assert "eager, rows 1, 3:" in out
    assert "\x1b" not in out
    assert ("<b>[red]x[/red]</b>" in out) == (form == "table")
    row = json.loads(command(tmp_path, "--format", "json")[1])[0]
    assert row["decode_floor_ratio"] == 3


def test_csv_has_no_formulas_and_json_is_exact(folder, command):
    cells = list(csv.DictReader(io.StringIO(command(folder, "--format", "csv")[1])))
    assert (cells[-1]["implementation"], cells[-1]["reason"][:5]) == ("'@bad", "'=1+1")
    assert (cells[0]["samples"], cells[-1]["samples"]) == ("9", "")
    assert json.loads(command(folder, "--format", "json")[1])[-1]["reason"].startswith(HOSTILE)


def test_parquet_has_the_rows_of_json_with_types(folder, command, tmp_path):
    write_result(folder, outcome("eager", 3, entry={"chunk": 4}), **{"hardware.mesh": [2, 2]})
    write_result(folder, outcome("eager", 3, entry={"chunk": "auto"}, reason="\udcff"), seed=1)
    assert command(folder, "--output", tmp_path / "rows.parquet") == (0, "", "")
    table = pq.read_table(tmp_path / "rows.parquet")
    expected = json.loads(command(folder, "--format", "json")[1])
    assert table.column_names == list(expected[0])
    for column in set(table.column_names) - {"entry.chunk", "reason"}:
        assert table[column].to_pylist() == [row[column] for row in expected]
    assert set(table["entry.chunk"].to_pylist()) == {None, "4", "auto"}
    assert [str(table[name].type) for name in ("samples", "speedup")] == ["int64", "double"]


@pytest.mark.parametrize("form", ["parquet", "html"])
def test_a_file_format_is_kept_from_a_terminal(folder, command, monkeypatch, form):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command(folder, "--format", form)[::2] == (
        2,
        f"error: --format {form}: needs a file; add --output report.{form}\n",
    )


def test_reading_in_several_processes_changes_nothing(folder, command, monkeypatch):
    write_result(folder, outcome("cut", 1)).write_text("{")
    alone = command(folder, folder)
    program = "from bench.report import bulk; bulk.BULK_FROM = 1; import runpy;"
    program += "runpy.run_module('bench.aggregate', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", program, folder, folder], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == alone


def test_output_takes_its_format_from_the_suffix(folder, command, tmp_path):
    assert command(folder, "--output", tmp_path / "new/rows.JSON") == (0, "", "")
    assert len(json.loads((tmp_path / "new/rows.JSON").read_text())) == 5


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:200], "not whole"),
        (lambda text: "", "not whole"),
        (lambda text: "[" * 100_000, "not whole"),
        (lambda text: "[1]", "not an rlsweep result"),
        (lambda text: '{"accuracy": 1}', "not an rlsweep result"),
        (lambda text: text.replace('"floor_ms": 2.0', '"floor_ms": "2"'), "not an rlsweep result"),
        (lambda text: text.replace('"reason": null', '"reason": 5'), "not an rlsweep result"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "upgrade"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_load(folder, command, spoil, cause):
    file = write_result(folder, outcome("other", 1))
    file.write_text(spoil(file.read_text()))
    code, out, err = command(folder, "--format", "json")
    assert (code, len(json.loads(out))) == (0, 5)
    (line,) = err.splitlines()
    assert str(file) in line
    assert cause in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_reads_the_same(folder, command, encoding):
    before, file = command(folder), next(folder.rglob("result.json"))
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert command(folder) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: DIR"),
        ("in nowhere", "nowhere: No such file"),
        ("empty", "no readable result.json"),
        ("in --format cvs", "did you mean csv?"),
        ("in --fromat csv", "did you mean --format?"),
        ("in --output empty", "cannot be written"),
        ("in --output result.json", "choose another name"),
        ("in --baseline eagre", "did you mean eager?"),
        ("in --output a.csv --plots a.csv", "--plots a.csv/"),
    ],
)
def test_bad_input(folder, command, monkeypatch, arguments, message):
    monkeypatch.chdir(folder.parent)
    (folder.parent / "empty").mkdir()
    code, out, err = command(*arguments.split())
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_imports_no_torch(folder):
    command = [sys.executable, "-X", "importtime", "-m", "bench.aggregate", folder]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rich" in imported
    assert not imported & {"torch", "matplotlib"}
