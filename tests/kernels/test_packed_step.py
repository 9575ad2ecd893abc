from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tunix.rl import algo_core, common

from bench.backends.jax.memory import bytes_per_device
from bench.backends.jax.mesh import make_mesh
from bench.workloads.sequence_packing.calls import TrainingCalls, sequences_of
from bench.workloads.sequence_packing.implementations.tunix_loss import (
    TunixLossStep,
    blank_example,
    grpo_config,
)
from bench.workloads.sequence_packing.model import abstract_model, tunix_config
from bench.workloads.sequence_packing.optimizer import make_optimizer
from rlsweep import PackedStep, TrainSequence, UnsupportedModel, pack_sequences
from rlsweep.kernels.packing import attention
from rlsweep.kernels.packing.placement import shard_rows
from tests.packing import DEVICE, plan


@pytest.fixture(scope="module")
def calls():
    return TrainingCalls(plan("workload.beta=0.5").point, DEVICE)


@pytest.fixture(scope="module")
def step(calls):
    options = {"pack_tokens": 64, "beta": 0.5, "temperature": 0.6, "wave": 1}
    return PackedStep(*calls.setup_arguments()[:3], reference=calls.training.reference, **options)


def drawn(*sizes, seed=0):
    random = np.random.default_rng(seed)
    return [
        TrainSequence(random.integers(1, 2000, 2), random.integers(1, 2000, size), random.normal())
        for size in sizes
    ]


def test_lengths_7_and_2_give_the_loss_and_gradient_of_tunix_on_each_alone(calls, step):
    # Others fill the packs, so that these share one. Their ratios are clipped on both sides.
    sequences = drawn(7, 2, 19, 19, 19)
    sequences = [
        replace(s, old_logprobs=np.linspace(-10, -7, len(s.completion))) for s in sequences
    ]
    assert pack_sequences(sequences, 64, 4).segments.max() == 2
    graph, state = nnx.split(calls.model)
    config, frozen = grpo_config(calls.training.settings), nnx.state(calls.training.reference)

    @jax.jit
    @jax.value_and_grad
    def alone(state, example):
        anchor = common.compute_per_token_logps(
            graph, frozen, example.prompt_ids, example.completion_ids, 0, 0, temperature=0.6
        )
        example = example.replace(ref_per_token_logps=anchor)
        return algo_core.grpo_loss_fn(nnx.merge(graph, state), example, config, 0, 0)[0] / 5

    results = []
    for sequence in sequences:
        example, size = blank_example(1, 2, 19, False), len(sequence.completion)
        example.prompt_ids[0], example.advantages[0] = sequence.prompt, sequence.advantage
        example.completion_ids[0, :size], example.completion_mask[0, :size] = sequence.completion, 1
        old = np.pad(sequence.old_logprobs, (0, 19 - size))[None]
        results.append(jax.device_get(alone(state, example.replace(old_per_token_logps=old))))
    loss, expected = jax.tree.map(lambda *parts: sum(parts), *results)

    report, gradients = step.gradients(sequences)
    assert (float(report.loss), report.tokens) == (pytest.approx(loss, rel=1e-5), 66)
    for found, wanted in zip(*map(jax.tree.leaves, (gradients, expected)), strict=True):
        assert np.linalg.norm(np.asarray(found) - wanted) < 1e-4 * np.linalg.norm(wanted)


def test_a_changed_token_reaches_neither_its_neighbours_nor_its_own_past(calls, step):
    packs = pack_sequences(drawn(7, 2, 19, 19, 19), 64, 4)

    def scores(packs):
        batch = shard_rows((packs, attention.choose_layout(packs, 0)), calls.mesh)
        with calls.mesh:
            return np.asarray(step._score([batch])[0])

    row = packs.segments.max(axis=1).argmax()
    for segment in (1, 2):
        (places,) = np.nonzero(packs.segments[row] == segment)
        tokens = packs.tokens.copy()
        tokens[row, places[2]] += 2  # Its neighbour may be its twin, with the same weights.
        changed = np.argwhere(scores(packs._replace(tokens=tokens)) != scores(packs))
        assert changed.tolist() == [[row, place] for place in places[2:]]


def test_a_band_holds_all_that_a_long_pack_attends_to():
    packs = pack_sequences(drawn(255, 127, 126, 1, 90, 200, 30), 1024)
    band = attention.choose_layout(packs, 0)
    assert band == attention.Band(128, 256)
    q, k, v = np.random.default_rng(0).normal(size=(3, *packs.tokens.shape, 2, 4))
    same = packs.segments[:, None, :, None] == packs.segments[:, None, None, :]
    expected = jax.jit(lambda: jax.nn.dot_product_attention(q, k, v, mask=same, is_causal=True))()
    found = jax.jit(
        lambda: attention.attend(*map(jnp.asarray, (q, k, v)), packs.segments, band, None)
    )()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_spans_cover_each_pack_with_its_padding():
    packs = pack_sequences(drawn(7, 2, 19), 64, 3)._replace(
        segments=np.array([[1, 1, 1, 2, 2, 0], [1, 2, 2, 2, 2, 2], [0] * 6])
    )
    spans = attention.choose_layout(packs, 9.0)
    assert spans.lengths[:, :4].tolist() == [[3, 2, 1, -1], [1, 5, -1, -1], [6, -1, -1, -1]]
    assert spans.offsets[:, :4].tolist() == [[0, 3, 5, 6], [0, 1, 6, -1], [0, 6, -1, -1]]


def test_what_it_cannot_train_is_refused(calls, step):
    with pytest.raises(ValueError, match="sequence 1 has 65 tokens, and a pack holds 64"):
        step(drawn(3, 63))
    with pytest.raises(ValueError, match="vocabulary of 2000"):
        step([TrainSequence(np.array([1]), np.array([2000]), 1.0)])
    with pytest.raises(ValueError, match="needs a reference"):
        PackedStep(calls.model, calls.optimizer, calls.mesh, beta=0.1)
    with pytest.raises(UnsupportedModel, match="RMSNorm is not"):
        PackedStep(calls.model.final_norm, calls.optimizer, calls.mesh)


@pytest.mark.parametrize("name", ["qwen3_30b_a3b", "qwen3_32b"])
def test_a_large_preset_traces_for_tpus_and_takes_the_memory_previewed(name, monkeypatch):
    mesh = make_mesh(plan().point.hardware)
    flash = ["hardware=tpu_mesh", "dtype=bf16", "workload.flash_attention=true", "batch_size=4"]
    point = plan(f"model={name}", *flash).point
    # Tunix asks this to choose its kernels for attention and experts.
    monkeypatch.setattr(
        jax, "devices", lambda: [SimpleNamespace(platform="tpu", device_kind="TPU v5p")]
    )
    model = abstract_model(tunix_config(point))
    graph, state = nnx.split(model)
    placed = jax.tree.map(
        lambda like, place: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=place),
        state,
        nnx.get_named_sharding(state, mesh),
    )
    previewed = point.workload.state_bytes(point)["weights"]
    assert bytes_per_device(placed) == pytest.approx(previewed, rel=0.005)

    def train(policy, frozen):
        model, reference = nnx.merge(graph, policy, copy=True), nnx.merge(graph, frozen)
        step = PackedStep(model, make_optimizer(model), mesh, reference=reference, beta=0.001)
        return step(sequences_of(point, 0)).loss, nnx.state(model)

    traced = jax.jit(train).trace(placed, placed)
    loss, trained = traced.out_info
    assert loss.shape == ()
    assert [x.shape for x in jax.tree.leaves(trained)] == [x.shape for x in jax.tree.leaves(state)]

    shallow = abstract_model(replace(model.config, num_layers=1))
    rows = TunixLossStep(
        shallow,
        make_optimizer_shapes(shallow),
        mesh,
        SimpleNamespace(reference=shallow, settings=point.workload),
    )
    with mesh:
        totals = jax.eval_shape(rows._zeros)
        summed = rows._accumulate.trace(
            totals, *rows._states, blank_example(4, 1024, 1024, False), 1.0
        )
    assert "splash" in str(summed.jaxpr)


def make_optimizer_shapes(model):
    return nnx.eval_shape(make_optimizer, model)
