import re
from unittest.mock import ANY

import pytest
import torch

from bench.core.check import explain_failures
from bench.core.errors import InputError
from bench.run.plan import plan_points
from bench.workloads.grpo_loss.implementations.plain import eager
from bench.workloads.grpo_loss.inputs import make_batch, make_objective
from bench.workloads.grpo_loss.problem import GrpoProblem
from bench.workloads.grpo_loss.reference import solve
from tests.oracle import assert_close, truth
from tests.planted import entry, only
from tests.planted.grpo_loss import GEMMA, GRANITE, PHI, RIGHT, WRONG, Memoises, point_with_head
from tests.planted.judging import verdict

EVERYTHING_ON = ["workload.temperature=0.7", "workload.beta=0.2", "workload.ragged=true", "seed=1"]
EVERYTHING_ON += ["workload.epsilon_high=0.4"]


def tiny_point(*overrides):
    return plan_points(["model=tiny", *overrides], multirun=False)[0].point


@pytest.fixture(scope="module", params=["bf16", "fp32"])
def problem(request):
    return GrpoProblem(tiny_point(*EVERYTHING_ON, f"dtype={request.param}"), "cpu")


def first_verdict(problem, loss):
    return explain_failures(problem.check(problem.prepare_probe(loss)()))


def test_plain_code_passes(problem):
    assert first_verdict(problem, eager) is None


@pytest.mark.parametrize("kind", WRONG)
def test_planted_fault_is_caught(problem, kind):
    assert first_verdict(problem, WRONG[kind])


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
        ("ignores_upstream_for_the_weight", r"^grad_weight [^;]* ignores backward's upstream"),
    ],
)
def test_the_reason_says_in_what_way_it_is_wrong(problem, kind, words):
    assert re.search(words, first_verdict(problem, WRONG[kind]))


@pytest.mark.parametrize(
    ("fields", "transforms"),
    [
        (GEMMA, {"softcap": 30}),
        (GRANITE, {"logit_scale": 1 / 16}),
        (PHI, {"bias": ANY}),
        ({"model_type": "llama"}, {}),
        ({"model_type": "unheard_of", "attn_logit_softcapping": 50}, {}),
    ],
)
def test_a_hub_models_head_is_its_true_one(tmp_path, fields, transforms):
    point = tiny_point(*point_with_head(tmp_path, fields))
    batch, logps = make_batch(point, "cpu")
    assert batch.transforms() == transforms
    products = batch.hidden.float() @ batch.weight.float().T
    assert batch.logit_scale * products.std().item() == pytest.approx(2, rel=0.05)
    objective = make_objective(point)
    solution = solve(batch, objective, logps, torch.float32)
    found = solution.terms.sum(), solution.grad_hidden, solution.grad_weight, solution.grad_bias
    expected = truth(vars(batch), **vars(objective))
    assert_close(found[: len(expected)], expected, 1e-4)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "bert", "num_attention_heads": 2}, "more than a linear layer"),
        ({"model_type": "unheard_of", "logit_scale": 0.5}, "logit_scale=0.5"),
    ],
)
def test_a_head_that_we_cannot_build_is_not_measured_as_a_plain_one(tmp_path, fields, cause):
    with pytest.raises(InputError, match=f"its head cannot be measured: .*{cause}"):
        make_batch(tiny_point(*point_with_head(tmp_path, fields)), "cpu")


def test_planted_faults_come_out_wrong_in_a_launch(launch):
    faults = entry("wrong", variants=f"{{kind:[{','.join(WRONG)}]}}")
    run = launch(*EVERYTHING_ON, faults, only("wrong"))
    assert run.code == 1
    assert [row["status"] for row in run.rows] == ["wrong"] * len(WRONG)


def test_faults_in_timed_calls_come_out_wrong_in_a_launch(launch):
    faults = ["doubles_repeats", "memoises_by_tokens", "every_fifth_call_nan_loss"]
    entries = [entry(name, target="grpo_loss.fault", _partial_=False, kind=name) for name in faults]
    run = launch(*entries, only("eager", *faults), "measure.samples=6")
    assert run["eager"]["status"] == "ok"
    for name in faults:
        assert (run[name]["status"], run[name]["median_ms"]) == ("wrong", None)
    assert "loss has NaN" in run["every_fifth_call_nan_loss"]["reason"]


def test_a_variant_has_new_values_and_the_same_work():
    problem, memo = GrpoProblem(tiny_point(), "cpu"), Memoises()
    before = problem.batch.hidden @ problem.batch.weight.T
    for variant in range(1, 9):
        problem.vary_inputs(variant)
        assert explain_failures(problem.spot_check(problem.prepare(memo)())) is None
        assert torch.equal(problem.batch.hidden @ problem.batch.weight.T, before)
    assert len(memo.answers) == 8


@pytest.mark.parametrize("seq_len", [1, 2, 3, 128])
def test_the_second_draw_keeps_the_lengths_and_nearly_the_width(seq_len):
    point = tiny_point(f"seq_len={seq_len}", "batch_size=4")
    first, second = (make_batch(point, "cpu", draw)[0].mask for draw in (0, 1))
    assert torch.equal(first.sum(1), second.sum(1))
    assert second.any(0).sum() <= first.any(0).sum() + 1
    assert torch.equal(first, second) == (seq_len == 1)


@pytest.mark.slow
def test_the_check_sweep_passes_right_losses_and_finds_what_the_default_point_cannot():
    sweep = tiny_point().workload.check_sweep
    points = [planned.point for planned in plan_points([f"sweep={sweep}"], multirun=False)]
    for name in ("eager", "fused", "liger", "trl_chunked"):
        assert [verdict(GrpoProblem(p, "cpu"), RIGHT[name]) for p in points] == [None] * len(points)
    for name in ("no_temperature", "no_kl", "old_for_reference", "token_mean", "one_epsilon"):
        assert verdict(GrpoProblem(tiny_point(), "cpu"), WRONG[name]) is None
        assert any(verdict(GrpoProblem(point, "cpu"), WRONG[name]) for point in points)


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
