"""`rlsweep.measure` from pytest, a script and a Jupyter kernel."""

import subprocess
import sys
import threading
from functools import partial

import nbclient
import nbformat
import pytest
import torch

import rlsweep
from bench import compare
from bench.measure.pickling import pickled

QUICK = ["measure=quick", "measure.samples=6", "measure.energy_s=0"]
KERNEL = """
import torch, triton, triton.language as tl, rlsweep

@triton.jit
def twice(x):
    return 2 * x

@triton.autotune([triton.Config({"BLOCK": 256})], key=["n"])
@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, twice(tl.load(x + i, i < n)), i < n)

def mine(x):
    kernel[(triton.cdiv(x.numel(), 256),)](x, y := torch.empty_like(x), x.numel())
    return y

mine(torch.ones(4, device="cuda" if torch.cuda.is_available() else "cpu"))
"""
CALL = f"""
report = rlsweep.measure(
    {{"plain": lambda x: 2 * x, "triton": mine, **others}},
    inputs=lambda n: {{"x": torch.randn(n, 8)}},
    grid={{"n": [4, 16]}},
    overrides={[*QUICK, "resume=true"]},
)
report.assert_correct()
"""


class Forgetful(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain, factor):
        context.save_for_backward(x, gain)
        context.factor = factor
        return x * gain

    @staticmethod
    def backward(context, upstream):
        x, gain = context.saved_tensors
        if context.factor is None:
            upstream = torch.ones_like(upstream)
        return upstream * gain, (context.factor != 0) * (upstream * x).sum(0), None


def scaled(x, gain):
    return x * gain


def rows_and_gain(n):
    return {"x": torch.randn(n, 32), "gain": torch.randn(32)}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_gradients_statuses_and_the_report(tmp_path, capsys):
    def slowly(x, gain):
        threading.Event().wait(0.05)
        return x * gain

    functions = {
        "plain": scaled,
        "slow": slowly,
        "own backward": lambda x, gain: Forgetful.apply(x, gain, 1),
        "zeros": lambda x, gain: Forgetful.apply(x, gain, 0),
        "no_upstream": lambda x, gain: Forgetful.apply(x, gain, None),
        "aborts": lambda x, gain: __import__("os").abort(),
    }
    options = {"backward": True, "dtype": torch.bfloat16, "flops": lambda n: 96 * n, "graph": False}
    report = rlsweep.measure(functions, rows_and_gain, {"n": [64]}, overrides=QUICK, **options)
    frame = report.frame().set_index("implementation")
    assert frame["status"].to_dict() == {
        **dict.fromkeys(["plain", "slow", "own backward"], "ok"),
        **{"zeros": "wrong", "no_upstream": "wrong", "aborts": "crashed"},
    }
    assert "grad_gain errs by 1 " in frame["reason"]["zeros"]
    assert frame.loc["plain", ["n", "dtype", "speedup"]].tolist() == [64, "bf16", 1]
    assert frame["floor_ratio"]["plain"] > 1
    assert str(report).startswith("functions dtype=bf16 n=64 on ")
    assert capsys.readouterr().out == ""

    report.assert_faster("plain", than="slow")
    with pytest.raises(AssertionError, match=r"slow is 0\.\d+ times as fast as plain"):
        report.assert_faster("slow", than="plain")
    with pytest.raises(AssertionError, match="zeros has no time"):
        report.assert_faster("zeros", than="slow")
    with pytest.raises(AssertionError, match="zeros is wrong at functions"):
        report.assert_correct()
    with pytest.raises(ValueError, match="did you mean slow"):
        report.assert_faster("plain", than="slw")

    stored = rlsweep.load("outputs")
    assert (stored.rows, str(stored)) == (report.rows, str(report))
    stored.save_html("pages/report.html")
    assert "own backward" in (tmp_path / "pages/report.html").read_text()
    assert compare.main(["outputs", "outputs"]) == 0


@pytest.mark.slow
def test_in_place_functions_must_say_so_and_inputs_keep_their_types():
    def inputs(shape):
        return torch.randn(shape, dtype=torch.bfloat16), torch.randn(shape[-1])

    def overwriting(x, gain):
        assert (x.dtype, gain.dtype) == (torch.bfloat16, torch.float32)
        x.mul_(gain)

    functions = {"says": overwriting, "silent": lambda x, gain: x.mul_(gain)}
    grid = {"shape": [(4, 8), (2, 3, 8)]}
    options = {"reference": lambda x, gain: (x * gain).to(x.dtype), "in_place": ["says"]}
    report = rlsweep.measure(functions, inputs, grid, overrides=QUICK, **options)
    assert {(row["shape"], row["implementation"], row["reason"]) for row in report.rows} == {
        (shape, *row)
        for shape in ("(4, 8)", "(2, 3, 8)")
        for row in (("says", None), ("silent", "changed its inputs: input0"))
    }


@pytest.mark.slow
def test_a_script_named_bench_needs_no_guard_and_resumes_what_has_not_changed(tmp_path):
    def run(factor, padding=""):
        (tmp_path / "helper.py").write_text(f"def times(x): return {factor} * x")
        others = (
            "def lazy(x):\n    from helper import times\n    return times(x)\n"
            "others = {'lazy': lazy, 'compiled': torch.compile(lambda x: x + x, backend='eager')}"
        )
        (tmp_path / "bench.py").write_text(f"{padding}{KERNEL}{others}{CALL}print(report)")
        return subprocess.run([sys.executable, "bench.py"], capture_output=True, text=True)

    first = run(2)
    assert (first.returncode, first.stdout.count(" ok ")) == (0, 8), first.stderr
    second = run(3, padding="# A comment moves every line.\n")
    assert "Running 2 rows (lazy) again: helper.py has changed." in second.stderr
    assert "again" not in second.stderr.partition("has changed")[2]
    assert "AssertionError: lazy is wrong" in second.stderr


@pytest.mark.slow
def test_a_notebook_shows_the_table_and_plots_beside_a_users_bench_package(tmp_path):
    (tmp_path / "bench").mkdir()
    (tmp_path / "bench/__init__.py").write_text("def add(x): return x + x")
    own = (
        "import sys; sys.path.insert(0, ''); import bench; others = {'own': lambda x: bench.add(x)}"
    )
    sources = [KERNEL, own, CALL + "report"]
    sources.append("import bench; assert bench.add(1) == 2")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook, timeout=300).execute()
    *progress, shown = notebook.cells[2].outputs
    assert "\x1b" not in "".join(output["text"] for output in progress)
    shown = shown["data"]
    assert shown["text/plain"].count(" ok ") == 6
    assert "<pre>functions n=4" in shown["text/html"] and "data:image/svg" in shown["text/html"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"functions": {}}, "functions: has no entries"),
        ({"functions": {"plain": 3}}, "plain is a int, not a function"),
        ({"inputs": lambda n: {"x": torch.ones(n), "eps": 1e-6}}, "eps is a float, not a tensor"),
        ({"inputs": lambda size: torch.ones(size)}, r"inputs: must take the grid's keys \['n'\]"),
        ({"inputs": {"x": torch.ones(1)}}, "inputs: is a dict"),
        ({"functions": {"locked": partial(scaled, threading.Lock())}}, "locked: .*_thread.lock"),
        ({"grid": {"n": []}}, "grid: n must have from 1"),
        ({"grid": {"device": [1]}}, "device is one of rlsweep's own columns"),
        ({"reference": "plane"}, "did you mean plain"),
        ({"in_place": ["other"]}, "in_place=other"),
        ({"overrides": "measure=quick"}, "must be a list"),
        pytest.param({"overrides": ["measure=qick"]}, "did you mean quick", marks=pytest.mark.slow),
    ],
)
def test_bad_input_raises_one_clear_exception(changes, message):
    arguments = {"functions": {"plain": scaled}, "inputs": rows_and_gain, "grid": {"n": [4]}}
    with pytest.raises(ValueError, match=message) as raised:
        rlsweep.measure(**arguments | changes)
    assert raised.value.__cause__ is None


def test_a_digest_follows_code_and_captured_values_alone():
    def digest(source, **values):
        return pickled(eval(source, {"__name__": "__main__", **values})).digest

    same = [digest("\n" * n + "lambda x: x * w", w=torch.ones(3)) for n in (0, 1)]
    others = [
        digest("lambda x: x + w", w=torch.ones(3)),
        digest("lambda x: x * w", w=torch.zeros(3)),
    ]
    assert same[0] == same[1] not in others


def test_a_compiled_function_keeps_its_options():
    import pickle

    from bench.backends.torch.private import compile_arguments

    compiled = torch.compile(scaled, fullgraph=True, dynamic=False, mode="max-autotune")
    function, options = compile_arguments(pickle.loads(pickled(compiled).content))
    assert (function.__name__, options["fullgraph"], options["dynamic"]) == ("scaled", True, False)
    assert options["options"]["max_autotune"]
