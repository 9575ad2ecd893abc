import re

import pytest
import torch

from bench.core.check import explain_failures
from bench.run.plan import plan_points
from bench.workloads.grpo_loss.implementations.plain import eager
from bench.workloads.grpo_loss.inputs import make_batch, make_objective
from bench.workloads.grpo_loss.problem import GrpoProblem
from bench.workloads.grpo_loss.reference import solve
from tests.oracle import assert_close, truth
from tests.planted import WRONG, entry, only

EVERYTHING_ON = ["workload.temperature=0.7", "workload.beta=0.2", "workload.ragged=true", "seed=1"]


def tiny_point(*overrides):
    return plan_points(["model=tiny", *overrides], multirun=False)[0].point


@pytest.fixture(scope="module", params=["bf16", "fp32"])
def problem(request):
    return GrpoProblem(tiny_point(*EVERYTHING_ON, f"dtype={request.param}"), "cpu")


def test_plain_code_passes(problem):
    assert explain_failures(problem.check(problem.prepare(eager)())) is None


@pytest.mark.parametrize("kind", WRONG)
def test_planted_fault_is_caught(problem, kind):
    assert explain_failures(problem.check(problem.prepare(WRONG[kind])()))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (
            "flipped_sign",
            r"loss errs .* and is \S+, not .*grad_hidden .* is -1 times the reference",
        ),
        ("scaled_weight_gradient", r"^grad_weight [^;]* is 1.05 times the reference$"),
        ("no_upper_clip", r"grad_hidden [^;]* is off in \d+ of \d+ clipped tokens, most at"),
        ("no_mask", r"grad_hidden [^;]* is off in \d+ of \d+ masked tokens"),
        ("one_row_unwritten", r"is off in 1 of \d+ unclipped tokens, most at \[1, \d+\]$"),
        ("zero", r"grad_weight [^;]* and is all zeros"),
    ],
)
def test_the_reason_says_in_what_way_it_is_wrong(problem, kind, words):
    assert re.search(words, explain_failures(problem.check(problem.prepare(WRONG[kind])())))


def test_planted_faults_come_out_wrong_in_a_launch(launch):
    faults = entry("wrong", variants=f"{{kind:[{','.join(WRONG)}]}}")
    run = launch(*EVERYTHING_ON, faults, only("wrong"))
    assert run.code == 1
    assert [row["status"] for row in run.rows] == ["wrong"] * len(WRONG)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo"])
def test_reference_agrees_with_the_oracle(monkeypatch, loss_type, level):
    monkeypatch.setattr("bench.workloads.grpo_loss.reference.CHUNK_LOGITS", 50_000)
    settings = [f"workload.loss_type={loss_type}", f"workload.importance_level={level}"]
    point = tiny_point(*EVERYTHING_ON, *settings, "batch_size=4")
    (batch, logps), objective = make_batch(point, "cpu"), make_objective(point)
    found = solve(batch, objective, logps, torch.float32)
    expected = truth(vars(batch), **vars(objective))
    assert_close([found.terms.sum(), found.grad_hidden, found.grad_weight], expected, 1e-4)


def test_inputs_clip_some_tokens_and_keep_clear_of_the_edges():
    batch, logps = make_batch(tiny_point("seq_len=1024"), "cpu")
    ratios = (logps - batch.old_logps)[batch.mask.bool()].exp()
    assert 0.05 < (ratios > 1.2).float().mean() < 0.15
    assert 0.05 < (ratios < 0.8).float().mean() < 0.15
    assert min((ratios / edge).log().abs().min() for edge in (0.8, 1.2)) > 0.05


def test_settings_shape_the_batch():
    settings = ["workload.prompt_fraction=0.25", "workload.zero_advantage_fraction=0.5"]
    point = tiny_point(*settings, "workload.ragged=true", "batch_size=6")
    batch, _ = make_batch(point, "cpu")
    assert not batch.mask[:, :32].any()
    assert batch.mask[0].sum() == 96
    assert len(batch.mask.sum(1).unique()) > 2
    assert (batch.advantages == 0).sum() == 3
    assert point.workload.work(point).flops == 6 * int(batch.mask.sum()) * 64 * 2000


def test_seed_decides_the_inputs():
    first, again, other = (make_batch(tiny_point(f"seed={s}"), "cpu")[0] for s in (3, 3, 4))
    assert torch.equal(first.weight, again.weight)
    assert not torch.equal(first.weight, other.weight)


@pytest.mark.parametrize(
    ("model", "hidden_size", "vocab_size"),
    [
        ("qwen3_4b", 2560, 151936),
        ("qwen2_5_7b", 3584, 152064),
        ("qwen2_5_3b", 2048, 151936),
        ("llama3_8b", 4096, 128256),
    ],
)
def test_presets(model, hidden_size, vocab_size):
    point = plan_points([f"model={model}"], multirun=False)[0].point
    assert (point.model.hidden_size, point.model.vocab_size) == (hidden_size, vocab_size)
    assert (point.seq_len, point.batch_size) == (4096, 1)
