import itertools
import json

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from bench.backends.jax.mesh import make_mesh
from bench.core.errors import InputError, Unavailable
from bench.workloads.sequence_packing.calls import TrainingCalls
from bench.workloads.sequence_packing.implementations import same_kernels, tunix_loss
from bench.workloads.sequence_packing.implementations.buckets import choose_widths
from bench.workloads.sequence_packing.model import Weights
from rlsweep.kernels.packing import placement
from rlsweep.kernels.packing import step as packed_step
from tests.language_models import COMMON, GATED
from tests.packing import DEVICE, build, plan, set_up, verdict

ONE_LAYER = "model.num_hidden_layers=1"


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        (
            ["hardware.mesh=[2,2]", ONE_LAYER, "dtype=bf16", "workload.param_dtype=bf16"],
            ["padded", "packed"],
        ),
        (["model=tiny_moe", ONE_LAYER, "workload.beta=0"], ["bucketed", "packed"]),
        (
            ["hardware.mesh=[2,2]", ONE_LAYER, "workload.off_policy=true"],
            ["padded", "bucketed", "bucketed_same_kernels", "packed"],
        ),
        (["model=tiny_moe", ONE_LAYER, "hardware.mesh=[2,2]"], ["padded", "packed"]),
    ],
    ids=["dense-2x2", "moe-4x1", "off-policy", "moe-2x2"],
)
def test_they_pass_with_weights_moments_and_batches_sharded(overrides, names, monkeypatch):
    problem, batches = build(*overrides), []

    def noting(*arguments):
        batches.append(placed := placement.shard_rows(*arguments))
        return placed

    for user in (packed_step, same_kernels, tunix_loss):
        monkeypatch.setattr(user, "shard_rows", noting)
    for name in names:
        assert verdict(problem, set_up(problem, name)) is None
        state = nnx.state((problem.model, problem.optimizer))
        matrices = [
            leaf
            for path, leaf in jax.tree.leaves_with_path(state)
            if leaf.ndim > 1 and "router" not in str(path)
        ]
        assert {leaf.size // leaf.addressable_shards[0].data.size for leaf in matrices} == {4}
    shards = {len(x) // len(x.addressable_shards[0].data) for x in jax.tree.leaves(batches)}
    assert shards == {problem.mesh.shape["fsdp"]}


def test_micro_batches_shrink_to_what_fits_and_lose_no_row():
    def shapes(*overrides):
        calls = TrainingCalls(plan(*overrides).point, DEVICE)
        padded = set_up(calls, "padded")
        padded._step = lambda examples: examples
        examples = padded(calls.sequences)
        assert sum(example.completion_mask.any(axis=1).sum() for example in examples) == 16
        return [example.completion_ids.shape for example in examples]

    assert shapes() == [(8, 48)] * 2
    assert shapes("hardware.memory_limit_gib=0.002") == [(4, 48)] * 4


@given(st.lists(st.integers(1, 12), min_size=1, max_size=20), st.integers(1, 4))
def test_no_other_buckets_pad_less(lengths, most):
    def cost(widths):
        return sum(min(width for width in widths if width >= length) for length in lengths)

    chosen = choose_widths(np.array(lengths), most)
    others = itertools.combinations_with_replacement(set(lengths), most - 1)
    assert len(chosen) <= most
    assert cost(chosen) == min(cost([*widths, max(lengths)]) for widths in others)


def test_a_mesh_that_does_not_divide_the_model_is_unavailable():
    point = plan("hardware.mesh=[1,4]").point
    with pytest.raises(Unavailable, match="tp=4 does not divide the model's key heads, 2"):
        Weights(point, make_mesh(point.hardware))


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_weights_from_a_folder_give_the_logits_of_transformers(family, tmp_path):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, head_dim=8, initializer_range=0.3,
        num_experts=4 if family == "qwen3_moe" else None, num_experts_per_tok=2,
        moe_intermediate_size=8, norm_topk_prob=True,
        rope_parameters={"rope_type": "default", "rope_theta": 50 if family == "qwen2" else 1e6},
    )  # fmt: skip
    original = transformers.AutoModelForCausalLM.from_config(config)
    original.save_pretrained(tmp_path)
    point = plan("model=hf", f"model.id={tmp_path}", "model.weights=pretrained").point
    weights = Weights(point, make_mesh(point.hardware))
    for array in jax.tree.leaves(weights.initial()):
        array.delete()  # as a step does
    tokens = np.arange(3, 12)[None]
    forward = nnx.jit(lambda model: model(tokens, tokens - 3, None, np.tri(9, dtype=bool)[None])[0])
    expected = original(torch.tensor(tokens)).logits.detach()
    np.testing.assert_allclose(forward(weights.policy()), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "fields", "found"),
    [
        ("qwen3", {"rope_theta": 5000000}, "rope_theta=5000000"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen2", {"rope_scaling": {"type": "linear", "factor": 4.0}}, "rope_type=linear"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window=True"),
    ],
)
def test_weights_that_tunix_would_run_as_another_model_are_refused(tmp_path, family, fields, found):
    config = COMMON | GATED | {"model_type": family, "rope_theta": 1e6} | fields
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match=f"has {found}, and Tunix's {family} computes with"):
        plan("model=hf", f"model.id={tmp_path}", "model.weights=pretrained")
