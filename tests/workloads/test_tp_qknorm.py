"""The workload on one device. Its ranks are tested in tests/run/test_ranks.py."""

import json

import pytest

from bench.run.plan import plan_points
from tests.planted_norms import entry, faulty

ALONE = ["workload=tp_qknorm", "measure.samples=2"]


def test_each_row_runs_or_says_what_it_needs(launch):
    run = launch(*ALONE)
    assert run.code == 0
    assert {row["implementation"]: row["status"] for row in run.rows} == {
        **dict.fromkeys(["three_step", "three_step_compiled"], "ok"),
        **dict.fromkeys(["sglang_three_step", "sglang_fused", "fused"], "unavailable"),
    }
    assert "pip install '.[sglang]'" in run["sglang_fused"]["reason"]
    assert run.results()[0]["implementations"]["three_step_compiled"]["compile_ms"] > 0
    row, moved = run["three_step"], (2 * 16 + 1) * (64 + 32) * 2
    assert row["gb_per_s"] == pytest.approx(moved / row["median_ms"] / 1e6)
    assert "hardware.world_size" not in row and "rank_spread_ms" not in row


def test_planted_faults_are_caught(launch):
    reasons = {
        "skips_k": "k errs",
        "shares_a_buffer": "q errs",  # so only the last layer is right
        "returns_one": "q is missing",
        "damages_weights": "changed its inputs: k_weight",
        "remembers": "in a timed call: q errs",
    }
    run = launch(*ALONE, *faulty(*reasons, rank=0), f"only=[three_step,{','.join(reasons)}]")
    assert (run.code, run["three_step"]["status"]) == (1, "ok")
    for name, reason in reasons.items():
        assert (run[name]["status"], run[name]["reason"][: len(reason)]) == ("wrong", reason)


def test_an_in_place_kernel_sees_the_same_values_in_its_thousandth_call(launch):
    run = launch(
        ALONE[0], entry("mine", "InPlace"), "only=mine", "measure.samples=1000", "workload.layers=1"
    )
    assert (run["mine"]["status"], run["mine"]["samples"]) == ("ok", 1000)


def test_a_time_is_of_one_layer(launch):
    run = launch(*ALONE, *faulty("dawdles", rank=0), "only=dawdles")
    (outcome,) = run.results()[0]["implementations"].values()
    assert min(outcome["samples_ms"]) >= 50 / 8
    assert min(outcome["samples_ms"]) < 50 <= outcome["first_call_ms"]


def test_the_default_is_minimax_m2s_attention():
    config = pytest.importorskip("transformers").MiniMaxM2Config()
    point = plan_points(["workload=tp_qknorm"], multirun=False)[0].point
    assert point.workload.widths(point.model) == (6144, 1024)
    assert point.workload.eps == config.rms_norm_eps
    shape = {key: value for key, value in vars(point.model).items() if hasattr(config, key)}
    assert len(shape) > 8 and shape == {key: getattr(config, key) for key in shape}


def test_ranks_that_share_a_device_are_not_ranked(launch):
    run = launch(*ALONE, entry("mine", "InPlace"), "only=[three_step,mine]")
    assert sorted((row["winner"], row["speedup"] is None) for row in run.rows) == [
        (False, False),
        (True, False),
    ]
    (file,), (result,) = run.folder.rglob("result.json"), run.results()
    for outcome in result["implementations"].values():
        outcome["flags"] = ["shared_device"]
    file.write_text(json.dumps(result))
    run = launch(*ALONE, entry("mine", "InPlace"), "only=[three_step,mine]", "resume=true")
    assert [(row["status"], row["winner"], row["speedup"]) for row in run.rows] == [
        ("ok", False, None)
    ] * 2
    assert "is not ranked" in run.out
