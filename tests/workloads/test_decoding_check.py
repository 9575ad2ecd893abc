from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch.testing import assert_close

from bench.core.check import explain_failures
from bench.run.plan import plan_points
from bench.workloads.decoding.implementations.hf import Generate
from bench.workloads.decoding.interface import Completions, Request
from bench.workloads.decoding.problem import DecodingProblem
from bench.workloads.decoding.reference import Reference
from tests.language_models import ARCHITECTURES, left_padded, logits_alone, make_model
from tests.planted import entry, only
from tests.planted.decoding import GREEDY_FAULTS, SAMPLING_FAULTS, Plain, verdict

RAGGED = ("workload=generation", "workload.ragged=true", "seq_len=12", "batch_size=3")
SAMPLED = (
    "workload=rollout", "workload.prompt=Add 2 and 3", "batch_size=16", "workload.new_tokens=24",
    "workload.temperature=0.7", "workload.top_k=30", "workload.top_p=0.7",
)  # fmt: skip


def point_of(*overrides):
    model = [] if any(text.startswith("model=") for text in overrides) else ["model=tiny"]
    return plan_points([*model, *overrides], multirun=False)[0].point


@cache
def problem_of(*overrides):
    return DecodingProblem(point_of(*overrides), "cpu")


def failures(problem, decoder):
    decoder.setup(*problem.setup_arguments())
    return explain_failures(problem.check(problem.prepare_probe(decoder)()))


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("settings", [RAGGED, SAMPLED, (*RAGGED, "model=tiny_opt")])
def test_plain_code_passes(settings, dtype):
    assert failures(problem_of(*settings, f"dtype={dtype}"), Plain()) is None


@pytest.mark.parametrize("model", ["tiny", "tiny_opt"])
@pytest.mark.parametrize("fault", GREEDY_FAULTS)
def test_planted_fault_is_caught(fault, model):
    assert failures(problem_of(*RAGGED, f"model={model}", "dtype=bf16"), Plain(fault))


@pytest.mark.parametrize("fault", SAMPLING_FAULTS)
def test_planted_fault_in_sampling_is_caught(fault):
    # Among the few tokens that top-p leaves, it takes thousands of draws to tell the temperature.
    settings = SAMPLED[:-1] if fault == "too_cold" else SAMPLED
    assert failures(problem_of(*settings, "dtype=bf16"), Plain(fault))


@pytest.mark.parametrize("fault", ["greedy", "no_top_p", "attends_to_padding"])
def test_a_fault_that_the_point_does_not_meet_is_not_held_against_it(fault):
    problem = DecodingProblem(point_of("workload=generation", "seq_len=5"), "cpu")
    assert verdict(problem, Plain(fault)) is None


def test_transformers_is_refused_at_no_seed():
    points = [point_of(*RAGGED), point_of(*SAMPLED, "batch_size=2", "workload.new_tokens=8")]
    problems = (DecodingProblem(replace(points[seed % 2], seed=seed), "cpu") for seed in range(20))
    assert {verdict(problem, Generate("eager"), timed_calls=1) for problem in problems} == {None}


@pytest.mark.parametrize("settings", [RAGGED, SAMPLED])
def test_variants_share_no_prefix_and_keep_the_work(settings):
    problem = DecodingProblem(point_of(*settings), "cpu")
    first, mask, starts = problem.prompts.clone(), problem.mask.clone(), set()
    for variant in range(1, 50):
        problem.vary_inputs(variant)
        starts.add(tuple(problem.prompts[0, :2].tolist()))
        assert torch.equal(problem.mask, mask)
        assert len(problem.prompts.unique(dim=0)) == len(first.unique(dim=0))
    assert len(starts - {tuple(first[0, :2].tolist())}) == 49
    problem.vary_inputs(0)
    assert torch.equal(problem.prompts, first)
    assert problem.restore_inputs() == []


def test_a_spot_check_costs_one_pass_over_one_row():
    problem, decoder, shapes = DecodingProblem(point_of(*RAGGED), "cpu"), Plain(), []
    assert failures(problem, decoder) is None
    problem.vary_inputs(1)
    outputs = problem.prepare(decoder)()
    problem.model.register_forward_hook(lambda model, ids, out: shapes.append(ids[0].shape))
    assert explain_failures(problem.spot_check(outputs)) is None
    assert shapes == [(1, 12 + 7)]


def test_either_side_of_a_near_tie_passes():
    problem = DecodingProblem(point_of(*RAGGED, "dtype=bf16"), "cpu")
    weight = problem.model.lm_head.weight.data
    weight[1::2] = weight[::2] * (1 - 2**-8)
    decoder = Plain()
    decoder.parts["choose"] = lambda logits, request: logits.argmax(1) ^ 1
    assert failures(problem, decoder) is None


def test_faults_come_out_wrong_in_a_launch(launch):
    faults = ["remembers_its_prompts", "right_only_when_probed", "changes_the_weights", "nan_once"]
    decoder = partial(entry, _target_="tests.planted.decoding.Plain", _partial_=False)
    planted = decoder("planted", variants=f"{{fault:[{','.join(faults)}]}}")
    run = launch(*RAGGED, planted, decoder("plain"), only("planted", "plain"), "measure.samples=2")
    assert (run.code, run["plain"]["status"]) == (1, "ok")
    assert [run[f"planted[fault={fault}]"]["status"] for fault in faults] == ["wrong"] * 4
    assert "weights" in run["planted[fault=changes_the_weights]"]["reason"]
    assert "in a timed call" in run["planted[fault=nan_once]"]["reason"]
    assert "prefill_ms" not in run["plain"]  # it never says when its prefill ends


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_reference_equals_an_fp32_copy(name):
    model, (prompts, mask) = make_model(name, dtype=torch.bfloat16), left_padded([9])
    tokens = torch.tensor([[5, 6, 7]])
    reference = Reference(model, Request(1, 9, False, 3), 200, floor=0)
    found = reference.expect(tuple(prompts[0].tolist()), (5, 6, 7))
    assert model.dtype == torch.bfloat16
    expected = logits_alone(model.float(), prompts, mask, tokens)[0]
    assert_close(found.logits, expected, atol=1e-5, rtol=0)


def test_a_row_ending_5_eos_pad_has_two_tokens_scored():
    problem = problem_of("workload=rollout", "batch_size=1", "workload.new_tokens=3", "dtype=fp32")
    config = problem.model.generation_config
    assert config.eos_token_id == config.pad_token_id
    tokens = torch.tensor([[5, config.eos_token_id, config.pad_token_id]])
    logits = logits_alone(problem.model, problem.prompts, problem.mask, tokens)
    logprobs = logits.log_softmax(2).gather(2, tokens[..., None])[..., 0]
    claimed = logprobs + torch.tensor([0.1, 0.3, 9])
    outputs = problem.prepare(lambda *_: Completions(tokens, claimed))()
    assert_close(outputs.scores, logprobs * torch.tensor([1, 1, 0]))
    metrics = problem.metrics(outputs)
    assert metrics["scored_tokens"] == 2
    assert (metrics["logprob_gap"], metrics["logprob_gap_max"]) == pytest.approx((0.2, 0.3), 1e-3)


def test_the_scoring_pass_keeps_its_graph():
    problem = problem_of("workload=rollout", "dtype=fp32")
    saved, decoder = [], Plain()
    decoder.setup(*problem.setup_arguments())
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        problem.prepare(decoder)()
    assert any(tensor.shape == (4 * 16, 2000) for tensor in saved)
