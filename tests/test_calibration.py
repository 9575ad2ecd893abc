import pytest
import torch

from bench import calibrate
from bench.core.backend import Kernel
from bench.core.errors import InputError
from bench.report import calibration
from bench.report.gate import resample
from bench.report.load import load_report
from bench.workloads.calibration import chain, host_chain
from tests.results import outcome, write_result

POINT = ["workload=calibration", "only=host_chain", "hardware=cpu", "measure.samples=2"]


@pytest.mark.parametrize("module", [chain, host_chain])
def test_the_chains_add_exactly(module):
    device = "cuda" if module is chain and torch.cuda.is_available() else "cpu"
    values, count = torch.arange(256.0, device=device), 37 if module is chain else 9000
    found = module.add_one_by_one(values, torch.tensor([count], dtype=torch.int32, device=device))
    assert torch.equal(found, values + count)


def test_the_command_runs_twins_in_both_orders(launch, tmp_path, capsys):
    code = calibrate.main([*POINT, "--runs", "2", "--output-dir", str(tmp_path)])
    out = capsys.readouterr().out
    for text in ("Not measured: CUPTI", "twin_a, twin_b", "twin_b, twin_a", "needs more --runs"):
        assert text in " ".join(out.split())
    assert code == 1  # two runs cannot show that the gate works
    (contest,) = load_report([tmp_path], pytest.fail).contests
    assert [(row["runs"], row["torch_benchmark_ms"] > 0) for row in contest.rows] == [(2, True)] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--runs 1", "--runs"), ("--part all", "timers"), ("resume=true", "sets it"), ("x=1", "x")],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        calibrate.main(arguments.split())


@pytest.mark.parametrize(
    ("kernel_ms", "ours", "peer", "verdict"),
    [
        (0.005, 1.08, 1.09, "met"),
        (0.005, 1.03, 1.02, "tied"),
        (0.005, 1.04, 1.02, "not closest"),
        (0.005, 1.12, 2.0, "missed"),
        (0.15, 0.97, 1.1, "missed"),
        (0.15, 1.01, 0.995, "not closest"),
    ],
)
def test_a_timer_that_errs_is_reported(tmp_path, kernel_ms, ours, peer, verdict):
    peers = dict(zip(calibration.PEERS, (3 * kernel_ms, peer * kernel_ms, 1.0), strict=True))
    seen = Kernel("_chain", calls=7 / 8, ms=kernel_ms * 7 / 8)  # the trace has lost a launch
    row = outcome("chain", ours * kernel_ms, kernel_ms=seen.ms, top_kernels=[seen], metrics=peers)
    write_result(tmp_path, row, **{"workload.graph": True, "workload.repeats": 8})
    section = calibration.timers(load_report([tmp_path], pytest.fail))
    assert (section.columns["target"], section.is_met) == ([verdict], verdict in ("met", "tied"))


@pytest.mark.parametrize(("bias", "noise", "are_met"), [(1.0, 0.004, True), (1.02, 0.2, False)])
def test_a_bias_between_twins_and_a_noisy_machine_are_reported(
    tmp_path, monkeypatch, bias, noise, are_met
):
    monkeypatch.setattr(resample, "TRIALS", 100)
    for run in range(20):
        ms = 10 * (1 + noise * (run % 5 - 2))
        write_result(tmp_path, outcome("twin_a", ms), outcome("twin_b", bias * ms))
    runs = list(calibration.processes_of(load_report([tmp_path], pytest.fail)))
    sections = [calibration.twins({"first": runs}), calibration.gate(runs)]
    assert [section.is_met for section in sections] == [are_met] * 2
