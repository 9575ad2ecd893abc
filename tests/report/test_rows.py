import json
import shutil
from pathlib import Path

import pytest

from tests.results import outcome, write_result

CONTRACT = (
    "workload, model, hardware, device, implementation, status, reason, seq_len, batch_size, "
    "dtype, median_ms, ci_low_ms, ci_high_ms, samples, runs, peak_memory_gib, extra_memory_gib, "
    "speedup, floor_ratio, flags"
)


def test_columns_and_figures(tmp_path, rows):
    details = {"peak_memory_bytes": 3 * 2**29, "yardsticks_ms": {"gemm": [4.0]}}
    write_result(
        tmp_path,
        outcome("eager", 10),
        outcome("bad", status="error", reason="why"),
        outcome("fast", 5, **details),
    )
    fast, eager, bad = rows()
    assert list(fast) == [*CONTRACT.split(", "), "tokens_per_s", "gemm_ratio", "winner"]
    expected = {
        "median_ms": 5, "ci_low_ms": 4.85, "ci_high_ms": 5.15, "samples": 9, "runs": 1,
        "speedup": 2, "floor_ratio": 2.5, "peak_memory_gib": 1.5, "tokens_per_s": 800,
        "gemm_ratio": 1.25,
    }  # fmt: skip
    assert {key: fast[key] for key in expected} == pytest.approx(expected)
    assert [row["winner"] for row in (fast, eager, bad)] == [True, False, False]
    assert (bad["reason"], bad["median_ms"], bad["speedup"]) == ("why", None, None)


def test_no_speedup_without_an_ok_baseline(tmp_path, rows):
    write_result(tmp_path, outcome("eager", 10, status="wrong"), outcome("fast", 50))
    assert [(row["speedup"], row["winner"]) for row in rows()] == [(None, True), (None, False)]


def test_another_baseline_for_each_workload_that_has_it(tmp_path, rows):
    write_result(tmp_path, outcome("eager", 10), outcome("fast", 5))
    write_result(tmp_path, outcome("eager", 10), outcome("slow", 40), workload="x")
    assert [row["speedup"] for row in rows("--baseline", "fast")] == [1, 0.5, None, None]
    both = rows("--baseline", "fast", "--baseline", "slow")
    assert [row["speedup"] for row in both] == [1, 0.5, 4, 1]


def test_namesakes_in_two_workloads_need_no_telling_apart(tmp_path, rows):
    write_result(tmp_path, outcome("fused", 1, entry={"_target_": "a.loss"}))
    write_result(tmp_path, outcome("fused", 1, entry={"_target_": "b.norm"}), workload="x")
    assert "entry._target_" not in rows()[0]


def test_replicates_pool_and_widen_the_interval(tmp_path, rows):
    for ms in (10, 10, 10, 20):
        write_result(tmp_path, outcome("eager", ms))
    (row,) = rows()
    assert (row["runs"], row["samples"], row["ci_high_ms"]) == (4, 36, 20)


@pytest.mark.parametrize(
    ("statuses", "standing"),
    [
        (["crashed", "ok"], "ok"),
        (["wrong", "crashed"], "wrong"),
        (["wrong", "ok"], "wrong"),
        (["error", "timeout"], "timeout"),
    ],
)
def test_which_status_stands(tmp_path, rows, statuses, standing):
    for status in statuses:
        write_result(tmp_path, outcome("eager", 10 if status == "ok" else None, status))
    assert [row["status"] for row in rows()] == [standing]


def test_installing_a_library_replaces_unavailable(tmp_path, rows):
    write_result(tmp_path, outcome("peer", status="unavailable"))
    write_result(tmp_path, outcome("peer", 3, versions={"lib": "1"}))
    assert [row["status"] for row in rows()] == ["ok"]


@pytest.mark.parametrize(
    ("point", "fields", "column"),
    [
        ({"device": "H200"}, {}, "device"),
        ({"torch": "2.14"}, {}, "versions.torch"),
        ({"seed": 1}, {}, "seed"),
        ({}, {"code": "def"}, "code"),
        ({}, {"versions": {"lib": "2"}}, "versions.lib"),
        ({}, {"entry": {"chunk": 4}}, "entry.chunk"),
    ],
)
def test_unlike_runs_stay_apart_and_show_why(tmp_path, rows, point, fields, column):
    write_result(tmp_path, outcome("eager", 10))
    write_result(tmp_path, outcome("eager", 20, **fields), **point)
    first, second = rows()
    assert first[column] != second[column]
    assert (first["speedup"], second["speedup"]) == (1, 1)


def test_points_sort_by_size_and_a_copy_counts_once(tmp_path, rows):
    for seq_len in (1024, 8, 256):
        file = write_result(tmp_path, outcome("eager", 10), seq_len=seq_len)
    shutil.copytree(file.parent, tmp_path / "copy")
    assert [(row["seq_len"], row["runs"]) for row in rows()] == [(8, 1), (256, 1), (1024, 1)]


def test_a_result_of_format_1_opens_whole(command):
    code, out, err = command(Path(__file__).with_name("format_1"), "--format", "json")
    rows = {row["implementation"]: row for row in json.loads(out)}
    assert (code, err) == (0, "")
    assert [row["status"] for row in rows.values()] == ["ok", "ok", "unavailable"]
    assert rows["eager"]["median_ms"] == pytest.approx(2.948376)
    assert rows["fused"]["speedup"] == pytest.approx(2.948376 / 5.919717)
