"""One implementation can neither cheat on its timed calls nor harm its peers."""

import pytest
import torch

from bench.core.backend import Ceilings, load_backend
from bench.core.workload import Work
from bench.run.worker.global_state import Switches

LOSSES = """
import threading, time, torch
from bench.workloads.grpo_loss.implementations.plain import eager

def state():
    flags = torch.is_grad_enabled(), torch.backends.mkldnn.enabled, torch.is_autocast_enabled("cpu")
    return *flags, torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision

def witness(batch, objective):
    assert state() == (True, True, False, 1, "none"), state()
    assert not any(thread.name == "spinner" for thread in threading.enumerate())
    return eager(batch, objective)

def switching(batch, objective):
    torch.backends.mkldnn.enabled = False
    torch.set_num_threads(2)
    return eager(batch, objective)

class Leaking:
    def close(self):
        torch.set_grad_enabled(False)
        torch.autocast("cpu").__enter__()

    def __call__(self, batch, objective):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return eager(batch, objective)

def spin():
    while True:
        time.sleep(0.001)

class Spinning:
    def setup(self, batch, objective):
        threading.Thread(target=spin, name="spinner", daemon=True).start()

    __call__ = staticmethod(eager)
"""
AT_IMPORT = """
import torch
from bench.workloads.grpo_loss.implementations.plain import eager
torch.backends.cuda.matmul.allow_tf32 = True

def loss(batch, objective):
    assert torch.backends.cuda.matmul.allow_tf32
    return eager(batch, objective)
"""
DOUBLES = """
import itertools, math
calls = itertools.count(1)

def fifth(value, point):
    return math.nan if next(calls) % 5 == 0 else 2 * value
"""
CHANGES = {
    "grad": lambda: torch.set_grad_enabled(False),
    "older_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "newer_tf32": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "all_tf32": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "cudnn_tf32": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "autocast": lambda: torch.autocast("cpu", torch.float16).__enter__(),
    "dtype": lambda: torch.set_default_dtype(torch.float64),
    "device": lambda: torch.set_default_device("meta"),
    "attention": lambda: torch.backends.cuda.enable_flash_sdp(False),
    "deterministic": lambda: torch.use_deterministic_algorithms(True),
    "inductor": lambda: setattr(torch._inductor.config, "combo_kernels", True),
}


def own(name, target):
    is_function = target.rpartition(".")[2].islower()
    return f"+workload.implementations.{name}={{_target_:{target},_partial_:{is_function}}}"


@pytest.mark.parametrize("change", CHANGES)
def test_a_switch_holds_for_the_one_that_set_it_alone(change):
    package = load_backend("bench.backends.torch")
    original, switches = package.read_switches(), Switches(package)
    with switches.of("culprit"):
        CHANGES[change]()
        changed = package.read_switches()
    with switches.of("peer"):
        assert package.read_switches() == original != changed
    with switches.of("culprit"):
        assert package.read_switches() == changed
    assert package.read_switches() == original
    assert switches.changed_by("culprit") and not switches.changed_by("peer")
    assert not switches.are_stuck


def test_culprits_are_flagged_and_their_peers_see_nothing(desk):
    (desk.folder / "losses.py").write_text(LOSSES)
    (desk.folder / "at_import.py").write_text(AT_IMPORT)
    names = ["switching", "Leaking", "Spinning", "witness"]
    entries = [own("tf32", "at_import.loss"), *(own(name, f"losses.{name}") for name in names)]
    point = ["model=tiny", "hardware=cpu", "measure.samples=3", f"only=[tf32,{','.join(names)}]"]
    done = desk.run(*point, *entries, usual=(), OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stdout
    rows = {row["implementation"]: row for row in desk.rows()}
    flags = {
        n: set(row["flags"].split(",")) - {"few_samples", "other_processes"}
        for n, row in rows.items()
    }
    assert flags == {
        **{name: {"changed_switches"} for name in ("tf32", "switching", "Leaking")},
        "Spinning": {"left_thread", "not_interleaved"},
        "witness": set(),
    }
    assert rows["switching"]["reason"] == "changes mkldnn.enabled, num_threads"
    assert rows["Spinning"]["reason"] == "leaves spinner running"
    assert done.stdout.count("sweep=check_grpo_loss") == 1


def test_timed_calls_are_judged_where_a_problem_has_no_spot_check(desk):
    (desk.folder / "doubles.py").write_text(DOUBLES)
    desk.run(own("fifth", "doubles.fifth"), "measure.samples=9")
    assert desk.verdicts()["plain"] == ("ok", None)
    assert desk.verdicts()["fifth"][1].startswith("in a timed call: double")
    assert desk.results()[0]["implementations"]["fifth"]["samples_ms"] == []


def test_a_time_far_below_the_floor_is_flagged_and_not_ranked(desk):
    (desk.folder / "heavy.py").write_text(
        "import time, toy_workload\n"
        "class Heavy(toy_workload.Toy):\n"
        "    def work(self, point): return toy_workload.Work(2e7, 1, 1, {})\n"
        "def honest(value, point): time.sleep(0.02); return 2 * value\n"
    )
    desk.run("workload._target_=heavy.Heavy", own("honest", "heavy.honest"))
    rows = {row["implementation"]: row for row in desk.rows()}
    assert (rows["plain"]["status"], "below_floor" in rows["plain"]["flags"]) == ("ok", True)
    assert (rows["honest"]["winner"], rows["plain"]["winner"]) == (True, False)


def test_skipped_work_and_cached_data_explain_a_time_below_the_floor():
    ceilings = Ceilings(1e12, 1e12, 1e12)
    assert Work(12e9, 0, 0, {}).least_credible_ms(ceilings) == 3
    assert Work(12e9, 0, 0, {}, skippable=2 / 3).least_credible_ms(ceilings) == pytest.approx(1)
    assert Work(0, 4e9, 4e9, {}).least_credible_ms(ceilings) == 1
    assert Work(0, 4e9, 4e6, {}).least_credible_ms(ceilings) == 0
