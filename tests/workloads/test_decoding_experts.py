"""The check on mixtures of experts, where rounding decides between experts that tie."""

from dataclasses import replace

import pytest
import torch

from bench.core.check import explain_failures
from bench.run.plan import plan_points
from bench.workloads.decoding.implementations.hf import Generate
from bench.workloads.decoding.problem import DecodingProblem
from bench.workloads.decoding.routing import TieDetector
from tests.language_models import make_model
from tests.planted.decoding import GREEDY_FAULTS, Plain, verdict

DEEPSEEK = {
    "hidden_size": 64, "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32,
    "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16, "first_k_dense_replace": 0,
    "n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4,
    "moe_intermediate_size": 32, "routed_scaling_factor": 2.5,
}  # fmt: skip
EXPERT_FAULTS = {
    "one_expert_too_few": ("top_k", 3),
    "ignores_the_groups": ("topk_group", 4),
    "unscaled_experts": ("routed_scaling_factor", 1.0),
    "unnormalised_experts": ("norm_topk_prob", False),
}


@pytest.fixture(scope="module")
def point(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    make_model("deepseek_v3", **DEEPSEEK).config.save_pretrained(folder)
    sizes = ["seq_len=12", "batch_size=4", "workload.new_tokens=12", "workload.ragged=true"]
    overrides = ["workload=generation", "model=hf", f"model.id={folder}", "dtype=bf16", *sizes]
    return plan_points(overrides, multirun=False)[0].point


def failures(point, decoder, change=lambda outputs: None):
    problem = DecodingProblem(point, "cpu")
    decoder.setup(*problem.setup_arguments())
    change(outputs := problem.prepare_probe(decoder)())
    return explain_failures(problem.check(outputs))


def test_transformers_is_refused_at_no_seed(point, monkeypatch):
    points = [replace(point, seed=seed) for seed in range(20)]
    assert {failures(seeded, Generate("eager")) for seeded in points} == {None}
    monkeypatch.setattr("bench.workloads.decoding.routing.TIE_ROUNDINGS", -1)
    assert any(failures(seeded, Generate("eager")) for seeded in points)


@pytest.mark.parametrize("fault", [name for name in GREEDY_FAULTS if name != "no_value_bias"])
def test_planted_fault_is_caught(point, fault):
    assert failures(point, Plain(fault))


@pytest.mark.parametrize("fault", EXPERT_FAULTS)
def test_planted_fault_in_the_routing_is_caught(point, fault):
    class Misrouted(Generate):
        def setup(self, model, request):
            super().setup(model, request)
            for module in self._model.modules():
                if hasattr(module, "topk_group"):
                    setattr(module, *EXPERT_FAULTS[fault])

    assert "too many for ties between experts" in failures(point, Misrouted())


def test_no_tie_excuses_a_logprob_that_its_own_logits_contradict(point):
    assert "logprobs" in failures(point, Plain(), lambda outputs: outputs.logprobs[1, 5].sub_(3))


def test_short_rows_are_not_refused_in_timed_calls(point):
    problem = DecodingProblem(replace(point, workload=replace(point.workload, new_tokens=1)), "cpu")
    assert verdict(problem, Generate("eager"), timed_calls=40) is None


def test_in_fp32_one_wrong_step_is_caught(point):
    def sharpen_the_tail(outputs):
        outputs.logits[1, 5, outputs.logits[1, 5].argmin()] -= 1

    assert "logits" in failures(replace(point, dtype="fp32"), Plain(), sharpen_the_tail)


@pytest.mark.parametrize(("dtype", "is_tied"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_tie_is_within_the_data_types_rounding(dtype, is_tied):
    with TieDetector(dtype) as detector:
        torch.tensor([[0.9, 0.5, 0.499, 0.1]]).topk(2)
    assert detector.has_ties == is_tied
