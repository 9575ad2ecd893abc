"""Finds the weights in a transformers model, with or without PEFT. Nothing is copied."""

from typing import Any

import torch
from torch import Tensor, nn

from rlsweep.kernels.decode.weights import Attention, Layer, Linear, Lora, Norm, Projection, Weights
from rlsweep.kernels.errors import UnsupportedModel

# Each family's key for its activation, and the value that the kernels compute.
ACTIVATIONS = {
    "qwen2": ("hidden_act", "silu"),
    "qwen3": ("hidden_act", "silu"),
    "llama": ("hidden_act", "silu"),
    "mistral": ("hidden_act", "silu"),
    "gemma3_text": ("hidden_activation", "gelu_pytorch_tanh"),
    "opt": ("activation_function", "relu"),
}
# Any other value of these changes the attention in a way that the kernels do not follow.
REQUIRED = {"is_causal": True, "use_bidirectional_attention": False, "attn_logit_softcapping": None}
# The others change their frequencies with the length, which a table cannot follow.
FIXED_ROPES = ("default", "linear", "llama3", "yarn")
EMBEDDINGS = ("Embedding", "Gemma3TextScaledWordEmbedding", "OPTLearnedPositionalEmbedding")


def read_weights(model: Any) -> Weights:
    """Raises UnsupportedModel."""
    model = _without_peft(model)
    config = getattr(model, "config", None)
    family = getattr(config, "model_type", type(model).__name__)
    if config is None or family not in ACTIVATIONS:
        raise UnsupportedModel(f"GraphDecoder runs {', '.join(ACTIVATIONS)}, not {family}")
    if not hasattr(model, "lm_head"):
        raise UnsupportedModel(f"{type(model).__name__} has no LM head; use AutoModelForCausalLM")
    key, activation = ACTIVATIONS[family]
    if getattr(config, key) != activation:
        raise UnsupportedModel(f"GraphDecoder does not run {family} with {getattr(config, key)}")
    for key, required in REQUIRED.items():
        if bool(value := getattr(config, key, required)) != bool(required):
            raise UnsupportedModel(f"GraphDecoder does not run {family} with {key}={value}")
    if len({tensor.device for tensor in model.parameters()}) > 1:
        raise UnsupportedModel("GraphDecoder needs all weights on one device")
    try:
        return _read_opt(model) if family == "opt" else _read_llama(model, activation)
    except AttributeError as error:
        raise UnsupportedModel(
            f"{type(model).__name__} is not built like transformers' {family}: {error}"
        ) from error


def _read_llama(model: Any, activation: str) -> Weights:
    config, body = model.config, model.model
    is_gemma = config.model_type == "gemma3_text"
    ropes = [*body.rotary_emb.rope_type.values()] if is_gemma else [body.rotary_emb.rope_type]
    for rope in ropes:
        if rope not in FIXED_ROPES:
            raise UnsupportedModel(f"GraphDecoder does not run {rope} RoPE")

    def rms(module: Any) -> Norm:
        module = _active(module)
        eps = module.eps if is_gemma else module.variance_epsilon
        return Norm(module.weight, None, eps, centred=False, offset=float(is_gemma))

    def read_layer(index: int, block: Any, following: Any) -> Layer:
        own = block.self_attn
        window = getattr(config if config.model_type == "mistral" else own, "sliding_window", None)
        attention = Attention(
            index, config.num_attention_heads, config.num_key_value_heads, own.head_dim,
            own.scaling, (rms(own.q_norm), rms(own.k_norm)) if hasattr(own, "q_norm") else None,
            window or 0, config.layer_types[index] if is_gemma else None,
        )  # fmt: skip
        after_attention = rms(block.post_attention_layernorm)
        return Layer(
            _projection(own.q_proj, own.k_proj, own.v_proj),
            attention,
            _projection(own.o_proj),
            _projection(block.mlp.up_proj, block.mlp.gate_proj),
            activation,
            _projection(block.mlp.down_proj),
            (rms(block.pre_feedforward_layernorm) if is_gemma else after_attention, rms(following)),
            (after_attention, rms(block.post_feedforward_layernorm)) if is_gemma else (None, None),
        )

    entries = [*(block.input_layernorm for block in body.layers), body.norm]
    embedding = _embedding(body.embed_tokens)
    # Gemma rounds its scale to the embedding's type.
    scale = torch.tensor(config.hidden_size**0.5, dtype=embedding.dtype, device="cpu")
    return Weights(
        embedding,
        rms(entries[0]),
        tuple(read_layer(i, block, entries[i + 1]) for i, block in enumerate(body.layers)),
        _projection(model.lm_head),
        None if "yarn" in ropes else config.max_position_embeddings,
        rotary=body.rotary_emb,
        embedding_scale=float(scale) if is_gemma else 1.0,
        logit_cap=config.final_logit_softcapping if is_gemma else None,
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
    heads = config.num_attention_heads
    head_dim = config.hidden_size // heads
    layers = tuple(
        Layer(
            _projection(block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj),
            Attention(index, heads, heads, head_dim, head_dim**-0.5),
            _projection(block.self_attn.out_proj),
            _projection(block.fc1),
            "relu",
            _projection(block.fc2),
            norms,
        )
        for index, (block, norms) in enumerate(zip(body.layers, pairs, strict=True))
    )
    return Weights(
        _embedding(body.embed_tokens),
        first,
        layers,
        _projection(model.lm_head),
        config.max_position_embeddings,
        learned_positions=_embedding(body.embed_positions)[body.embed_positions.offset :],
        project_in=body.project_in and _projection(body.project_in),
        project_out=body.project_out and _projection(body.project_out),
        post_norm=not config.do_layer_norm_before,
    )


def _without_peft(model: Any) -> Any:
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA":
            raise UnsupportedModel(f"GraphDecoder runs PEFT's LoRA, not {type(config).__name__}")
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _active(module: Any) -> Any:
    """Of a module in PEFT's `modules_to_save`, the copy that a forward pass would use."""
    if type(module).__name__ != "ModulesToSaveWrapper":
        return module
    names, copies = module.active_adapters, module.modules_to_save
    is_on = names and not module.disable_adapters and all(name in copies for name in names)
    return copies[names[0]] if is_on else module.original_module


def _projection(*modules: Any) -> Projection:
    return Projection(tuple(_linear(_active(module)) for module in modules))


def _linear(module: Any) -> Linear:
    loras: tuple[Lora, ...] = ()
    if _class_name(module) == "peft.tuners.lora.layer.Linear":
        module, loras = module.base_layer, _loras(module)
    return Linear(_own_weight(module, type(module) is nn.Linear), module.bias, loras)


def _loras(module: Any) -> tuple[Lora, ...]:
    if module.merged and module.disable_adapters:  # PEFT would rewrite the base weights
        raise UnsupportedModel("GraphDecoder cannot disable a merged adapter; unmerge it first")
    if module.merged or module.disable_adapters:
        return ()
    names = [name for name in module.active_adapters if name in module.lora_A]
    for name in names:
        if name in module.lora_variant:
            variant = type(module.lora_variant[name]).__name__
            raise UnsupportedModel(f"GraphDecoder runs plain LoRA, not {variant}")
        if module.lora_B[name].bias is not None:
            raise UnsupportedModel("GraphDecoder does not run LoRA with lora_bias=True")
    return tuple(
        Lora(
            _linear(module.lora_A[name]).weight,
            _linear(module.lora_B[name]).weight,
            module.scaling[name],
        )
        for name in names
    )


def _embedding(module: Any) -> Tensor:
    module = _active(module)
    is_plain = isinstance(module, nn.Embedding) and type(module).__name__ in EMBEDDINGS
    return _own_weight(module, is_plain)


def _own_weight(module: Any, is_plain: bool) -> Tensor:
    """An adapter or a quantised layer has a `weight` too, which is not what it computes with."""
    if not is_plain or type(module.weight) is not nn.Parameter or module.weight.itemsize < 2:
        raise UnsupportedModel(
            "GraphDecoder needs plain, whole nn.Linear and nn.Embedding layers, and found a "
            f"{_class_name(module)}; merge adapters and shards first"
        )
    weight: Tensor = module.weight
    if not weight.is_contiguous():
        raise UnsupportedModel("GraphDecoder needs contiguous weights")
    return weight


def _class_name(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _layer_norm(module: Any) -> Norm:
    module = _active(module)
    return Norm(module.weight, module.bias, module.eps, centred=True)
