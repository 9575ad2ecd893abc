"""What the page says and draws. test_browser.py opens it."""

import shlex
import struct
import sys
from xml.etree import ElementTree

import pytest
from matplotlib.colors import to_rgba

from bench.core.workload import PhaseWork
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
        label: [" ".join("".join(getattr(p, "name", p) for p in parts).split()) for parts in lines]
        for label, lines in said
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
        "Fastest": "fast is the fastest at 3 of 4 points, in 10.0 ms to 40.0 ms: "
        "2.00x to 5.00x as fast as the next, and 2.00x to 3.00x as fast as the baseline, eager. "
        "eager is the fastest at seq_len=1024, in 4.00 ms: 1.25x as fast as fast.",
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
    assert list(words(tmp_path / "shared")) == ["No winner", "Keep in mind"]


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


def test_the_answer_says_who_did_not_run_and_what_disturbed_the_rest(tmp_path):
    listed = {"implementations": {name: {} for name in ("eager", "ours", "peer", "engine")}}
    ours = measured("ours[chunk=2]", 1, 1, flags=["throttled", "not_interleaved"])
    write_result(tmp_path, ours, outcome("peer", status="unavailable"), shown=listed)
    later = measured("ours[chunk=2]", 2, 1, code="new"), measured("eager", 3, 1)
    write_result(tmp_path, *later, outcome("peer", status="unavailable"), shown=listed, seq_len=16)
    said = words(tmp_path)
    assert said["Did not run"] == [
        "Unavailable here: peer.",
        "Not asked for: engine, eager (at 1 of 2 points).",
    ]
    apart, throttled, changed = said["Keep in mind"]
    assert throttled == "The GPU was throttled by a power or heat limit at 1 of 2 points."
    assert apart.startswith("The flag not_interleaved is on ours[chunk=2] at 1 of 2 points: timed")
    assert changed == "The code or the libraries of ours[chunk=2] differ between the points."


def test_each_device_has_its_own_answer_curves_and_plots(tmp_path):
    for size in (8, 16):
        write_result(tmp_path, measured("ours", 1, 1), measured("eager", 2, 1), seq_len=size)
        on_cpu = measured("ours", 9, 1, code="other"), measured("eager", 3, 1)
        write_result(tmp_path, *on_cpu, device="EPYC", kind="cpu", torch="3", seq_len=size)
    write_result(tmp_path, measured("ours", 1, 1), device="TPU v4", kind="tpu", workload="x")
    report = load_report([tmp_path], pytest.fail)
    gpu, tpu, cpu = chapters.chapters_of(report, looks := Looks(report))
    assert [chapter.device for chapter in (gpu, tpu, cpu)] == ["GPU H100", "TPU v4", "CPU EPYC"]
    for chapter, winner in ((gpu, "ours"), (cpu, "eager")):
        ((look, claim, *_),) = dict(answer(chapter.report.contests, [], looks))["Fastest"]
        assert (look.name, claim.partition(",")[0]) == (winner, " is the fastest at both points")
        assert [curve.values for curve in chapter.curves] == [[8, 16]]
        assert all(plot.context.endswith(chapter.device) for plot in chapter.plots)
    names = [chapter.plots[0].name for chapter in (gpu, tpu, cpu)]
    assert names == ["w-h100-time_by_seq_len", "x-time", "w-epyc-time_by_seq_len"]


def plots_of(folder):
    report = load_report([folder], pytest.fail)
    (chapter,) = chapters.chapters_of(report, Looks(report))
    return {plot.title: plot for plot in chapter.plots}


def bars_of(plot):
    """The start and the length of each bar, by its row and its name in the legend."""
    figure = plot._figure()
    (axes,), (legend,) = figure.axes, figure.legends
    keys = zip(legend.legend_handles, legend.texts, strict=True)
    names = {to_rgba(handle.get_color()): text.get_text() for handle, text in keys}
    rows = [label.get_text() for label in axes.get_yticklabels()]
    return {
        (rows[round(bar.get_center()[1])], names[bar.get_facecolor()]): (
            round(bar.get_x(), 6),
            round(bar.get_width(), 6),
        )
        for bar in axes.patches
    }


def test_phases_stack_and_nested_ones_count_once(tmp_path):
    def phased(name, total_ms, **phases):
        return measured(name, total_ms, 1, phases_ms={n: [ms] * 9 for n, ms in phases.items()})

    write_result(
        tmp_path,
        phased("nested", 10, first=2, rest=5, whole=7, last=3),
        phased("flat", 20, whole=12, last=3),
        phased("bare", 30),
        phases=dict.fromkeys(["first", "rest", "last"], PhaseWork(1, 1)),
    )
    assert bars_of(plots_of(tmp_path)["Time by phase"]) == {
        ("nested", "first"): (0, 2), ("nested", "rest"): (2, 5), ("nested", "last"): (7, 3),
        ("flat", "whole"): (0, 12), ("flat", "last"): (12, 3),
        ("flat", "outside these phases"): (15, 5), ("bare", "outside these phases"): (0, 30),
    }  # fmt: skip


def test_each_phase_shows_its_memory(tmp_path):
    held = {"generate_peak": 3 * 2**30, "train_peak": 2 * 2**30}
    write_result(tmp_path, measured("eager", 1, 4, held_memory_bytes=held))
    plots = plots_of(tmp_path)
    assert "Time by phase" not in plots
    assert bars_of(plots["Memory by phase"]) == {
        ("eager", "generate peak"): (0, 3),
        ("eager", "train peak"): (0, 2),
        ("eager", "peak of the call"): (0, 4),
    }


def test_an_axis_says_so_if_and_only_if_it_is_logarithmic(tmp_path):
    write_sweep(tmp_path)
    drawn = [plot._figure().axes[0] for plot in plots_of(tmp_path).values()]
    axes = [axis for plot in drawn for axis in (plot.xaxis, plot.yaxis)]
    found = {(a.axis_name, a.get_scale(), "log scale" in a.get_label_text()) for a in axes}
    assert found == {(name, *kind) for name in "xy" for kind in (("log", True), ("linear", False))}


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
    assert (python, "hardware=cpu" in arguments) == (
        sys.executable,
        run.origin.device_kind == "cpu",
    )
    assert desk.run(*arguments, usual=()).returncode == 0
    again = [(row["seed"], row["implementation"]) for row in desk.rows() if row["runs"] == 2]
    assert (again, len(desk.rows())) == ([(2, run.name)], 6)


@pytest.mark.parametrize(
    ("typed", "point", "expected"),
    [
        ([], {}, "hardware=single_gpu"),
        (["hardware=auto", "seed=0"], {"hardware": "cpu"}, "seed=0 hardware=cpu"),
        (["hardware=my_box"], {}, "hardware=my_box"),
        (
            ["hardware=multi_gpu"],
            {"hardware": "multi_gpu", "hardware.world_size": 8},
            "hardware=multi_gpu hardware.world_size=8",
        ),
        (
            ["hardware=gpu_mesh", "hardware.mesh=[-1,2]"],
            {"hardware": "gpu_mesh", "hardware.mesh": "[4,2]"},
            "hardware=gpu_mesh 'hardware.mesh=[4,2]'",
        ),
    ],
)
def test_a_rows_command_names_the_hardware_that_ran(tmp_path, typed, point, expected):
    write_result(tmp_path, outcome("eager", 1), launched={"overrides": typed}, **point)
    (((run,),),) = (contest.pools for contest in load_report([tmp_path], pytest.fail).contests)
    assert command_of(run) == f"rlsweep {expected} only=eager"


@pytest.mark.parametrize(
    ("name", "status", "executable", "expected"),
    [
        ("peer", "unavailable", ".venv/bin/python", ".venv-peer/bin/python"),
        ("peer", "ok", None, ".venv-peer/bin/python"),
        ("peer", "ok", "/opt/both/bin/python", "/opt/both/bin/python"),
        ("eager", "ok", ".venv-peer/bin/python", ".venv-peer/bin/python"),
        ("eager", "ok", None, "python"),
    ],
)
def test_a_rows_command_uses_its_interpreter(tmp_path, name, status, executable, expected):
    install = "python -m venv .venv-peer && .venv-peer/bin/pip install peer"
    launched = {"command": "python launch.py"} | ({"executable": executable} if executable else {})
    shown = {"implementations": {"peer": {"install": install}, "eager": {}}}
    write_result(tmp_path, outcome(name, 1, status), launched=launched, shown=shown)
    (((run,),),) = (contest.pools for contest in load_report([tmp_path], pytest.fail).contests)
    assert shlex.split(command_of(run))[:2] == [expected, "launch.py"]
