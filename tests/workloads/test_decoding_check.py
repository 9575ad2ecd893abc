from functools import cache, partial

import pytest
import torch
from torch.testing import assert_close

from bench.core.check import explain_failures
from bench.run.plan import plan_points
from bench.workloads.decoding.interface import Completions, Request
from bench.workloads.decoding.problem import DecodingProblem
from bench.workloads.decoding.reference import Reference
from tests.language_models import ARCHITECTURES, left_padded, logits_alone, make_model
from tests.planted import entry, only
from tests.planted_decoders import GREEDY_FAULTS, LATER_FAULTS, SAMPLING_FAULTS, Plain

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


def test_either_side_of_a_near_tie_passes():
    problem = DecodingProblem(point_of(*RAGGED, "dtype=bf16"), "cpu")
    weight = problem.model.lm_head.weight.data
    weight[1::2] = weight[::2] * (1 - 2**-8)
    decoder = Plain()
    decoder.parts["choose"] = lambda logits, request: logits.argmax(1) ^ 1
    assert failures(problem, decoder) is None


def test_faults_come_out_wrong_in_a_launch(launch):
    faults = [*LAUNCH_FAULTS, "no_tokens"]
    decoder = partial(entry, _target_="tests.planted_decoders.Plain", _partial_=False)
    planted = decoder("planted", variants=f"{{fault:[{','.join(faults)}]}}")
    run = launch(*RAGGED, planted, decoder("plain"), only("planted", "plain"), "measure.samples=1")
    assert (run.code, run["plain"]["status"]) == (1, "ok")
    assert [run[f"planted[fault={fault}]"]["status"] for fault in faults] == ["wrong"] * 4
    assert "weights" in run["planted[fault=changes_the_weights]"]["reason"]
    assert "prefill_ms" not in run["plain"]  # it never says when its prefill ends


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_reference_equals_an_fp32_copy(name):
    model, (prompts, mask) = make_model(name, dtype=torch.bfloat16), left_padded([9])
    tokens = torch.tensor([[5, 6, 7]])
    reference = Reference(model, Request(1, 9, False, 3), 200, floor=0)
    found = reference.expect(tuple(prompts[0].tolist()), (5, 6, 7))
    assert model.dtype == torch.bfloat16
    expected = logits_alone(model.float(), prompts, mask, tokens)[0]
    assert_close(torch.from_numpy(found.logits), expected, atol=1e-5, rtol=0)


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
