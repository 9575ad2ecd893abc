"""Each fault is planted in a step that otherwise passes."""

import _thread
import threading
from copy import deepcopy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tunix.rl import algo_core, common, function_registry
from tunix.rl import utils as tunix_utils

from bench.core.check import explain_failures
from bench.run.plan import plan_points
from bench.workloads.sequence_packing.implementations import deadlock
from bench.workloads.sequence_packing.miniature import Miniature
from bench.workloads.sequence_packing.sketch import sketch
from rlsweep.kernels.packing import step as packed_step
from tests.packing import DEVICE, build, plan, set_up, verdict
from tests.planted import sequence_packing as planted

SHORT = ["batch_size=2", "workload.response_limit=48", "workload.pack_tokens=64"]


@pytest.fixture(scope="module")
def problem():
    return build()


@pytest.fixture(scope="module")
def step(problem):
    return set_up(problem, "packed")._step


def failing(problem, implementation):
    found = problem.check(problem.prepare(implementation)())
    return {name for name, deviation in found.items() if not deviation.passes}


def with_gradients(step, alter):
    def call(sequences):
        report, gradients = step.gradients(sequences)
        step._update(alter(gradients))
        return report

    return call


def test_the_step_passes_again_and_again_and_on_changed_inputs(problem, step):
    assert [verdict(problem, step), verdict(problem, step)] == [None, None]
    assert problem.restore_inputs() == []


def test_sequences_that_see_each_other(problem, step, monkeypatch):
    def joined(*arguments):
        packs = pack(*arguments)
        return packs._replace(segments=np.ones_like(packs.segments))

    pack = packed_step.pack_sequences
    monkeypatch.setattr(packed_step, "pack_sequences", joined)
    assert "gradient" in failing(problem, step)


def test_a_mean_over_tokens_in_place_of_sequences(problem, step, monkeypatch):
    def evenly(*arguments):
        packs = pack(*arguments)
        counted = packs.weights > 0
        return packs._replace(weights=np.float32(counted / counted.sum()))

    pack = packed_step.pack_sequences
    monkeypatch.setattr(packed_step, "pack_sequences", evenly)
    assert {"gradient", "loss"} <= failing(problem, step)


def test_a_token_cut_off_whatever_is_reported(problem, step):
    def cut(sequences):
        sequences.sort(key=len)
        return step(
            [*sequences[:-1], replace(sequences[-1], completion=sequences[-1].completion[:-1])]
        )

    assert {"tokens", "gradient"} <= failing(problem, cut)
    tokens = sum(len(sequence.completion) for sequence in problem.sequences)
    assert "gradient" in failing(problem, lambda sequences: cut(sequences)._replace(tokens=tokens))


def test_two_optimizer_steps_or_none(problem, step):
    assert "steps of the optimizer: 2, not 1" in verdict(problem, lambda s: [step(s), step(s)][1])
    assert "steps of the optimizer: 0, not 1" in verdict(problem, lambda s: step.gradients(s)[0])


def test_a_scale_that_clipping_would_hide(problem, step):
    doubled = with_gradients(step, lambda gradients: jax.tree.map(lambda g: 2 * g, gradients))
    assert verdict(problem, doubled).startswith("gradient errs by 1 ")


def test_one_small_tensor(problem, step):
    def spoil(gradients):
        bias = gradients["layers"][1]["attn"]["k_bias"]
        bias.set_value(bias.get_value() * 1.001)
        return gradients

    assert failing(problem, with_gradients(step, spoil)) == {"gradient_tensor"}


def test_nan(problem, step):
    spoilt = with_gradients(step, lambda gradients: jax.tree.map(lambda g: g * jnp.nan, gradients))
    assert "gradient has NaN or infinity" in verdict(problem, spoilt)


def test_a_reference_pass_that_scores_the_policy(problem, step, monkeypatch):
    monkeypatch.setattr(step, "_reference", problem.model)
    assert "kl" in failing(problem, step)


def test_weights_that_stay_as_they_were(problem, step):
    def unapplied(sequences):
        report = step(sequences)
        nnx.update(problem.model, problem.weights.initial())
        return report

    assert verdict(problem, unapplied) == "weights were not updated"


def test_no_report(problem):
    assert verdict(problem, lambda sequences: 0.0) == "report has no loss; return a StepReport"


def test_a_donated_reference_is_noticed_and_restored(problem, step):
    problem.training.reference.final_norm.w.get_value().delete()
    assert problem.restore_inputs() == ["reference"]
    assert verdict(problem, step) is None


def test_remembered_sequences():
    problem = build()
    step, first = set_up(problem, "packed"), problem.sequences
    problem.change_inputs()
    assert verdict(problem, step) is None
    assert "gradient" in failing(problem, lambda sequences: step(first))


def test_a_variant_has_other_tokens_and_the_same_answer(problem, step):
    before = problem.sequences
    problem.vary_inputs(1)
    pairs = list(zip(before, problem.sequences, strict=True))
    found = problem.spot_check(problem.prepare(step)())
    problem.vary_inputs(0)
    assert explain_failures(found) is None
    assert 0.3 < np.concatenate([a.completion != b.completion for a, b in pairs]).mean() < 0.7


@pytest.fixture(scope="module")
def miniature():
    """Of the default point, whose 28 layers in bf16 have a bound above 20%."""
    point = plan("model=deepseek_r1_distill_qwen_1_5b", "dtype=bf16", *SHORT).point
    return Miniature.of(point)


@pytest.mark.parametrize("fault", ["kl_of_the_wrong_sign", "drops_the_longest_fifth"])
def test_the_miniature_of_a_deep_model_shows_small_faults(miniature, fault):
    found = miniature.check(lambda: deepcopy(planted.FAULTS[fault]), DEVICE)
    assert not found["fp32_gradient"].passes and found["fp32_gradient"].bound < 0.1


def test_the_miniature_allows_for_rounding_that_an_implementation_always_does(miniature):
    found = miniature.check(planted.AlwaysIn16Bits, DEVICE)
    assert found["fp32_gradient"].error > 1e-3 and explain_failures(found) is None


def test_the_miniature_leaves_out_what_runs_only_in_16_bits(miniature, capsys):
    precision = jax.config.jax_default_matmul_precision
    assert miniature.check(planted.OnlyIn16Bits, DEVICE) == {}
    assert "the check in fp32 is left out" in capsys.readouterr().out
    assert jax.config.jax_default_matmul_precision == precision


def test_the_check_sweep_finds_a_step_that_does_not_clip():
    overrides = [f"sweep={plan().point.workload.check_sweep}", "hardware.mesh=[4,1]"]
    point = plan_points(overrides, multirun=False)[0].point
    problem = point.workload.build(point, DEVICE)
    step = set_up(problem, "packed")
    assert verdict(problem, step) is None
    assert "gradient" in failing(
        problem, lambda s: step([replace(x, old_logprobs=None) for x in s])
    )
    wider = planted.WrongSettings(epsilon=1.1)
    wider.setup(*problem.setup_arguments())
    assert "loss" in failing(problem, wider)


def test_a_sketch_keeps_the_norm_of_errors_that_plain_sums_would_cancel():
    stripes = np.outer(np.ones(500), np.resize([1.0, -1.0], 64))
    lone = np.zeros((500, 64))
    lone[321, 7] = 3
    for error in (stripes, lone):
        assert np.linalg.norm(jax.jit(sketch)(error)) == pytest.approx(
            np.linalg.norm(error), rel=0.1
        )


def test_a_learner_that_deadlocks_is_wrong_and_says_so():
    problem = build(micro_batch=1, pack_tokens=128)
    learner = set_up(problem, "tunix_learner_packed")
    reason = verdict(problem, learner)
    assert reason.startswith("step deadlocked") and "; tokens trained: " in reason
    with pytest.raises(RuntimeError, match="cannot be timed"):
        problem.prepare(learner)()


def test_a_deadlock_is_seen_beside_a_thread_that_threading_does_not_know(monkeypatch):
    monkeypatch.setattr(deadlock, "POLLS", 3)
    lock, release = threading.Lock(), threading.Event()
    with lock:
        _thread.start_new_thread(lambda: lock.acquire(), ())
        assert not deadlock.finishes(lambda: release.wait(20), threading.enumerate())
    release.set()


def test_a_mended_tunix_passes(monkeypatch):
    """With its version as it is."""
    pack, process = tunix_utils.pack_sequences, common.process_ids

    def pack_each_micro_batch(micro_batches, budget):
        for micro_batch in micro_batches:
            yield [packs[0] for packs in pack(iter([micro_batch]), budget)]

    def with_mask(prompt, completion, pad_id, eos_id, segments=None, positions=None):
        tokens, places, mask, kept = process(
            prompt, completion, pad_id, eos_id, segments, positions
        )
        if segments is not None:
            mask = jnp.tril(segments[:, :, None] == segments[:, None, :])
        return tokens, places, mask, kept

    def by_sequence(model, example, algo_config, **ids):
        same = example.segment_ids[:, :, None] == example.segment_ids[:, None, :]
        sizes = (same * example.completion_mask[:, None, :]).sum(axis=-1)
        weighted = example.replace(completion_mask=example.completion_mask / jnp.maximum(sizes, 1))
        algo_config.loss_agg_mode = "token-mean"
        return algo_core.grpo_loss_fn(model, weighted, algo_config, **ids)

    monkeypatch.setattr(tunix_utils, "pack_sequences", pack_each_micro_batch)
    monkeypatch.setattr(common, "process_ids", with_mask)
    monkeypatch.setattr(function_registry, "get_policy_loss_fn", lambda name: by_sequence)
    problem = build(micro_batch=4, pack_tokens=120)  # a shape that no other test has traced
    assert verdict(problem, set_up(problem, "tunix_learner_packed")) is None
