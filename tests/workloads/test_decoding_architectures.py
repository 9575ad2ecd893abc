"""Hub models whose layers are not Llama's: their counts, their floors and changed sizes."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from bench.core.architecture import Attention, Counts
from bench.core.backend import Ceilings
from bench.core.errors import InputError
from bench.core.shape import Shape
from bench.run.plan import plan_points
from bench.workloads.decoding.implementations.hf import Generate
from bench.workloads.decoding.model import transformers_config
from bench.workloads.decoding.problem import DecodingProblem
from bench.workloads.decoding.work import decoding_work
from tests.language_models import COMMON, GATED
from tests.planted.decoding import verdict

INF = float("inf")
SIZES = COMMON | GATED | {"head_dim": 16}
ATTENTION, MLP, HEAD = 48 * 2 * (4 + 2) * 16, 3 * 48 * 72, 200 * 48
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA = {
    "model_type": "gemma3",
    "vision_config": TOWER,
    "text_config": SIZES
    | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
}
NEMOTRON = SIZES | {
    "model_type": "nemotron_h", "hybrid_override_pattern": "ME*", "num_hidden_layers": 3,
    "mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 6, "n_groups": 1, "chunk_size": 4,
    "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 32,
}  # fmt: skip


@pytest.fixture
def point_of(tmp_path):
    def plan(config, *overrides, workload="generation"):
        (tmp_path / "config.json").write_text(json.dumps(config))
        usual = [f"workload={workload}", "model=hf", f"model.id={tmp_path}", "dtype=fp32"]
        prompt = "seq_len=8" if workload == "generation" else "workload.prompt_len=8"
        sizes = [prompt, "batch_size=2", "workload.new_tokens=3"]
        return plan_points([*usual, *sizes, *overrides], multirun=False)[0].point

    return plan


def test_hybrid_layers_and_shared_experts_are_counted(point_of):
    mamba = 48 * (32 + 44 + 4) + 44 * 4 + 32 * 48  # in, the convolution, and out
    expert, shared, router = 2 * 48 * 16, 2 * 48 * 32, 8 * 48
    dense = mamba + ATTENTION + shared + router
    assert Shape.of(point_of(NEMOTRON).model).counts == Counts(
        dense + 8 * expert + 2 * HEAD, dense + 2 * expert, (Attention(INF, 64, 128),), 4 * 8 * 6
    )


def test_windows_are_counted_and_a_vision_tower_is_held_but_not_read(point_of):
    counts = Shape.of(point_of(GEMMA).model).counts
    assert counts.attention == (Attention(5, 64, 128), Attention(INF, 64, 128))
    assert counts.active_parameters == 2 * (ATTENTION + MLP) < counts.parameters - HEAD


def test_a_plain_family_may_have_windows_too(point_of):
    windows = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 3}
    shape = Shape.of(point_of(SIZES | windows | {"model_type": "qwen3"}).model)
    assert [layers.window for layers in shape.counts.attention] == [INF, 3]


def test_a_rope_that_depends_on_the_positions_is_no_obstacle(point_of):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}}
    shape = Shape.of(point_of(SIZES | rope | {"model_type": "mistral", "sliding_window": 7}).model)
    assert shape.counts.attention == (Attention(7, 128, 256),)


def test_latent_attention_need_cache_only_its_latent(point_of):
    latent = {"kv_lora_rank": 10, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
    config = COMMON | latent | {"model_type": "deepseek_v3", "num_key_value_heads": 4}
    shape = Shape.of(point_of(config | {"intermediate_size": 72}).model)
    assert shape.counts.attention == (Attention(INF, 2 * 14, 2 * 4 * 20),)


@pytest.mark.parametrize("window", [1, 4, 9, 12, 100])
def test_the_floor_reads_what_is_in_each_window_and_each_rows_state(window):
    counted = Counts(1000, 100, (Attention(window, 3, 5),), state_values=7)
    shape = Shape(*[1] * 12, counted)
    prompts, lengths = [10, 10, 7, 7], [2, 6, 3, 1]
    held, pairs = [], 0
    for step in range(6):
        live = [row for row, length in enumerate(lengths) if length > step]
        seen = [
            (row // 2, None if place < prompts[row] else row, place)
            for row in live
            for place in range(prompts[row] + step)[-window:]
        ]
        held.append(3 * len(set(seen)) + 7 * len(live))
        pairs += len(seen) * (step > 0)
    work = decoding_work(shape, 1, prompts, lengths, group_size=2, scored=False)
    assert work.phases["decode"].bytes_moved == 5 * 101 + sum(held[1:])
    assert work.phases["decode"].flops == 2 * (8 * 101 + 5 * pairs)
    assert work.bytes_resident == pytest.approx(1000 + max(held), abs=3)


@pytest.mark.parametrize("workload", ["generation", "grpo_step"])
def test_a_model_whose_reads_are_unknown_has_no_floor_but_its_weights_count(point_of, workload):
    chunked = {"model_type": "llama4_text", "attention_chunk_size": 4, "intermediate_size_mlp": 8}
    point = point_of(SIZES | chunked, workload=workload)
    work = point.workload.work(point)
    assert work.floor_ms(Ceilings(1, 1, 1)) == 0
    assert work.bytes_resident > 4 * 2 * 16 * MLP


@pytest.mark.parametrize(("config", "layers"), [(GEMMA, 1), (GEMMA, 5), (NEMOTRON, 4)])
def test_the_number_of_layers_can_be_changed(point_of, config, layers):
    model = point_of(config, f"model.num_hidden_layers={layers}").model
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(transformers_config(model))
    assert len(built.get_decoder().layers) == layers


def test_a_hybrid_model_keeps_an_attention_layer(point_of):
    with pytest.raises(InputError, match="no attention layer; keep at least 3"):
        point_of(NEMOTRON, "model.num_hidden_layers=2")


def test_a_size_goes_under_the_familys_own_name(point_of):
    config = {"model_type": "gpt2", "n_embd": 48, "n_head": 4, "n_layer": 2, "vocab_size": 200}
    point = point_of(config, "model.intermediate_size=10", "model.num_hidden_layers=3")
    assert Shape.of(point.model).active_parameters == 3 * 48 * (4 * 48 + 2 * 10)


def test_sizes_that_a_family_refuses_are_named_before_anything_runs(point_of):
    with pytest.raises(InputError, match=r"gemma2 does not take these sizes: .*hidden size \(50\)"):
        point_of(SIZES | {"model_type": "gemma2"}, "model.hidden_size=50")


def test_hf_runs_a_model_that_sdpa_cannot_compute(point_of):
    experts = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}
    assert verdict(DecodingProblem(point_of(SIZES | experts), "cpu"), Generate()) is None
