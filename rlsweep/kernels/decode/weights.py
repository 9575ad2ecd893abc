"""A transformers model's tensors, by their part in a decoder. Nothing is copied."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from rlsweep.kernels.errors import UnsupportedModel

ACTIVATIONS = {"qwen2": "silu", "qwen3": "silu", "llama": "silu", "opt": "relu"}
# The others change their frequencies with the length, which a table cannot follow.
FIXED_ROPES = ("default", "linear", "llama3", "yarn")


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool  # LayerNorm, or else RMSNorm


class Layer(NamedTuple):
    qkv: tuple[Linear, Linear, Linear]
    qk_norms: tuple[Norm, Norm] | None
    out: Linear
    up: Linear
    gate: Linear | None  # with it SwiGLU, and without it ReLU
    down: Linear
    norms: tuple[Norm, Norm | None]  # after the attention's sum, and after the MLP's


class Weights(NamedTuple):
    embedding: Tensor
    first_norm: Norm | None
    layers: tuple[Layer, ...]
    head: Linear
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    learned_positions: Tensor | None = None
    project_in: Linear | None = None
    project_out: Linear | None = None
    post_norm: bool = False  # the norm's output, not its input, is the next residual


def read_weights(model: Any) -> Weights:
    """Raises UnsupportedModel."""
    config = getattr(model, "config", None)
    family = getattr(config, "model_type", type(model).__name__)
    if config is None or family not in ACTIVATIONS:
        raise UnsupportedModel(f"GraphDecoder runs {', '.join(ACTIVATIONS)}, not {family}")
    if not hasattr(model, "lm_head"):
        raise UnsupportedModel(f"{type(model).__name__} has no LM head; use AutoModelForCausalLM")
    activation = config.activation_function if family == "opt" else config.hidden_act
    if activation != ACTIVATIONS[family]:
        raise UnsupportedModel(f"GraphDecoder does not run {family} with {activation}")
    if len({(tensor.device, tensor.dtype) for tensor in model.parameters()}) > 1:
        raise UnsupportedModel("GraphDecoder needs all weights on one device, in one dtype")
    return _read_opt(model) if family == "opt" else _read_llama(model)


def _read_llama(model: Any) -> Weights:
    config, body = model.config, model.model
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise UnsupportedModel("GraphDecoder does not run sliding-window attention")
    if body.rotary_emb.rope_type not in FIXED_ROPES:
        raise UnsupportedModel(f"GraphDecoder does not run {body.rotary_emb.rope_type} RoPE")
    entries = [*(block.input_layernorm for block in body.layers), body.norm]
    layers = tuple(
        Layer(
            _qkv(block.self_attn),
            (_rms(block.self_attn.q_norm), _rms(block.self_attn.k_norm))
            if hasattr(block.self_attn, "q_norm")
            else None,
            _linear(block.self_attn.o_proj),
            _linear(block.mlp.up_proj),
            _linear(block.mlp.gate_proj),
            _linear(block.mlp.down_proj),
            (_rms(block.post_attention_layernorm), _rms(following)),
        )
        for block, following in zip(body.layers, entries[1:], strict=True)
    )
    return Weights(
        _own_weight(body.embed_tokens, nn.Embedding),
        _rms(entries[0]),
        layers,
        _linear(model.lm_head),
        config.num_attention_heads,
        config.num_key_value_heads,
        body.layers[0].self_attn.head_dim,
        config.max_position_embeddings,
        rotary=body.rotary_emb,
    )


def _read_opt(model: Any) -> Weights:
    config, body = model.config, model.model.decoder
    attention_norms = [_layer_norm(block.self_attn_layer_norm) for block in body.layers]
    mlp_norms = [_layer_norm(block.final_layer_norm) for block in body.layers]
    # Before or after its block, each norm follows a sum; only the ends differ.
    if config.do_layer_norm_before:
        last = body.final_layer_norm and _layer_norm(body.final_layer_norm)
        first, pairs = attention_norms[0], zip(mlp_norms, [*attention_norms[1:], last], strict=True)
    else:
        first, pairs = None, zip(attention_norms, mlp_norms, strict=True)
    layers = tuple(
        Layer(
            _qkv(block.self_attn),
            None,
            _linear(block.self_attn.out_proj),
            _linear(block.fc1),
            None,
            _linear(block.fc2),
            norms,
        )
        for block, norms in zip(body.layers, pairs, strict=True)
    )
    return Weights(
        _own_weight(body.embed_tokens, nn.Embedding),
        first,
        layers,
        _linear(model.lm_head),
        config.num_attention_heads,
        config.num_attention_heads,
        config.hidden_size // config.num_attention_heads,
        config.max_position_embeddings,
        learned_positions=body.embed_positions.weight[body.embed_positions.offset :],
        project_in=body.project_in and _linear(body.project_in),
        project_out=body.project_out and _linear(body.project_out),
        post_norm=not config.do_layer_norm_before,
    )


def _qkv(attention: Any) -> tuple[Linear, Linear, Linear]:
    return _linear(attention.q_proj), _linear(attention.k_proj), _linear(attention.v_proj)


def _linear(module: Any) -> Linear:
    return Linear(_own_weight(module, nn.Linear), module.bias)


def _own_weight(module: Any, kind: type[nn.Module]) -> Tensor:
    """An adapter or a quantised layer has a `weight` too, which is not what it computes with."""
    if type(module) is not kind or type(module.weight) is not nn.Parameter:
        raise UnsupportedModel(
            f"GraphDecoder needs plain, whole nn.{kind.__name__} layers, and found a "
            f"{type(module).__module__}.{type(module).__name__}; merge adapters and shards first"
        )
    weight: Tensor = module.weight
    if not weight.is_contiguous():
        raise UnsupportedModel("GraphDecoder needs contiguous weights")
    return weight


def _rms(module: Any) -> Norm:
    return Norm(module.weight, None, module.variance_epsilon, centred=False)


def _layer_norm(module: nn.LayerNorm) -> Norm:
    return Norm(module.weight, module.bias, module.eps, centred=True)
