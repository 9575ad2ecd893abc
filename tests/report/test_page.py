"""What the page says and draws. test_browser.py opens it."""

import shlex
import struct
from xml.etree import ElementTree

import pytest

from bench.report.load import load_report
from bench.report.page import chapters
from bench.report.page.answer import answer
from bench.report.page.curves import find_curves
from bench.report.page.looks import Looks
from bench.report.page.point_plots import pareto_front
from bench.report.reproduce import command_of
from tests.launching import doubling
from tests.results import measured, outcome, write_result, write_sweep


def words(folder):
    report = load_report([folder], pytest.fail)
    said = answer(report.contests, find_curves(report.contests), Looks(report))
    return {
        label: ["".join(getattr(part, "name", part) for part in parts) for parts in sentences]
        for label, sentences in said
    }


def curves(folder, *points):
    for point in points:
        write_result(folder, measured("eager", 1, 1), **point)
    found = find_curves(load_report([folder], pytest.fail).contests)
    return [(curve.keys, curve.values) for curve in found]


def test_the_answer_of_a_sweep(tmp_path):
    write_sweep(tmp_path)
    said = {label: " ".join(text).replace("\xd7", "x") for label, text in words(tmp_path).items()}
    assert said == {
        "Fastest": "fast is the fastest at 3 of 4 points: 2.00x to 5.00x as fast as the next, "
        "and 2.00x to 3.00x as fast as the baseline, eager. "
        "eager is the fastest at seq_len=1024, in 4.000 ms: 1.25x as fast as fast.",
        "Leanest": "lean is the leanest at all 4 points: 50% less peak memory than fast.",
        "Where it changes": "Along seq_len, eager wins at 1024; fast from 2048 to 8192.",
        "Failed": "bad failed the check at 4 points. eager ran out of memory at 1 point.",
    }


def test_the_answer_claims_no_more_than_was_shown(tmp_path):
    rows = [measured("a", 10, 1), measured("b", 10.1, 1), outcome("cheat", 1, "wrong")]
    write_result(tmp_path / "tie", *rows)
    assert words(tmp_path / "tie")["Fastest"][0].endswith("as b. The lead is too close to call.")
    assert words(tmp_path / "tie")["Leanest"][0].endswith("1.00 GiB, but level with b.")
    write_result(tmp_path / "shared", outcome("a", 1, flags=["shared_device"]))
    assert list(words(tmp_path / "shared")) == ["No winner"]


def test_the_answer_of_a_search(tmp_path):
    for name, size in (("eager", 1000), ("lean", 4000)):
        write_result(tmp_path, measured(name, size, 1), find_max="seq_len", seq_len=size)
    assert words(tmp_path) == {
        "Largest": ["lean runs the largest seq_len: 4,000, 4.00\xd7 that of eager."]
    }


def test_a_grid_has_curves_along_each_axis(tmp_path):
    grid = [{"model": model, "seq_len": size} for model in "ab" for size in (16, 8)]
    assert curves(tmp_path, *grid) == [(["seq_len"], [8, 16])] * 2 + [(["model"], ["a", "b"])] * 2


def test_keys_that_were_walked_together_make_one_curve(tmp_path):
    zipped = [{"seq_len": size, "batch_size": rows} for size, rows in ((8, 2), (16, 2), (32, 1))]
    assert curves(tmp_path, *zipped) == [(["seq_len", "batch_size"], [8, 16, 32])]


def test_no_line_joins_two_devices(tmp_path):
    other = {"device": "B200", "torch": "3", "seq_len": 32}
    assert curves(tmp_path, {"seq_len": 8}, {"seq_len": 16}, other) == [(["seq_len"], [8, 16])]


def test_the_pareto_front():
    points = [(1, 9), (1, 8), (2, 8), (3, 4), (4, 5), (5, 1)]
    rows = [{"peak_memory_gib": gib, "median_ms": ms} for gib, ms in points]
    assert [tuple(row.values()) for row in pareto_front(rows)] == [(1, 8), (3, 4), (5, 1)]


def test_a_plot_holds_the_rows_figures(tmp_path):
    write_sweep(tmp_path)
    report = load_report([tmp_path], pytest.fail)
    (chapter,) = chapters.chapters_of(report, Looks(report))
    (axes,) = chapter.sweeps["seq_len"][0].plots[0]._figure().axes
    eager, fast, _, oom = axes.lines
    assert fast.get_xydata().tolist() == [[1024, 5], [2048, 10], [4096, 20], [8192, 40]]
    assert list(axes.collections[1].get_segments()[0][:, 1]) == pytest.approx([4.85, 5.15])
    assert (list(oom.get_xdata()), oom.get_color()) == ([8192], eager.get_color())


def test_plots_as_files(tmp_path, command, monkeypatch):
    monkeypatch.setattr(chapters, "MOST_POINTS", 1)
    names = ["$\\frac{a}$ <i>&", "_hidden\x00\u4e2d"]
    for model in ("../up", "other"):
        rows = [measured(name, 1, 1) for name in names]
        write_result(tmp_path / "in", *rows, outcome("big", status="oom"), model=model)
    code, _, err = command(tmp_path / "in", "--plots", tmp_path / "out")
    assert (code, err.count("\n"), "1 of its 2 points; --where" in err) == (0, 1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    assert len(list((tmp_path / "out").glob("*.png"))) == 6
    texts = set(ElementTree.parse(tmp_path / "out/w-time_by_model.svg").getroot().itertext())
    assert {names[0], "_hidden \u4e2d", "../up", "out of memory"} <= texts
    picture = (tmp_path / "out/w-time_by_model.png").read_bytes()
    assert (picture[1:4], struct.unpack(">I", picture[16:20])) == (b"PNG", (940,))


def test_each_rows_command_measures_that_row_again(desk):
    (desk.folder / "mine.yaml").write_text("grid: {seed: [1, 2]}")
    entry = doubling("odd", variants="{token_bytes:[1,2]}", known_issue="'$(touch x); a\"b'")
    desk.run(entry, "sweep=mine.yaml", "output_dir=first", "resume=true")
    pool = load_report([desk.folder], pytest.fail).contests[1].pools
    (run,) = next(runs for runs in pool if runs[0].name == "odd[token_bytes=2]")
    python, _, *arguments = shlex.split(command_of(run))
    assert (python, desk.run(*arguments, usual=()).returncode) == ("python", 0)
    again = [(row["seed"], row["implementation"]) for row in desk.rows() if row["runs"] == 2]
    assert (again, len(desk.rows())) == ([(2, run.name)], 6)
