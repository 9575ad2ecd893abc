"""Which models Tunix can build, on which meshes, and where their weights are. No framework here."""

from pathlib import Path

from bench.core.errors import InputError, Unavailable
from bench.core.hub import language_fields
from bench.core.model import EXPERT_KEYS, PRETRAINED, ModelConfig
from bench.core.shape import Shape
from bench.core.whole_model import require_layers, require_rotary_heads, require_stored_shape

FAMILIES = ("qwen2", "qwen3", "qwen3_moe")
ROPE_THETA, NORM_EPS = 1_000_000, 1e-6  # Qwen's usual ones


def weights_source(model: ModelConfig) -> str | None:
    """The folder; None for random weights."""
    return str(Path(model.id).expanduser()) if model.id and model.weights == PRETRAINED else None


def layer_constants(model: ModelConfig) -> tuple[float, float]:
    """RoPE's base and the norms' epsilon."""
    if (source := weights_source(model)) is None:
        return ROPE_THETA, NORM_EPS
    fields = language_fields(source)
    return fields["rope_parameters"]["rope_theta"], fields["rms_norm_eps"]


def require_usable(model: ModelConfig) -> None:
    if model.model_type not in FAMILIES:
        raise InputError(
            f"model={model.name}: is of type {model.model_type}, and sequence_packing runs "
            f"{', '.join(FAMILIES)}"
        )
    is_mixture = model.model_type == "qwen3_moe"
    require_layers(model, EXPERT_KEYS * is_mixture)
    if model.num_experts and not is_mixture:
        raise InputError(f"model.num_experts={model.num_experts}: needs model.model_type=qwen3_moe")
    if model.num_experts and (model.num_experts_per_tok or 0) > model.num_experts:
        raise InputError(f"model.num_experts_per_tok: must be at most {model.num_experts}")
    require_rotary_heads(model)
    if model.weights == PRETRAINED:
        _require_weights(model)


def require_divisible(model: ModelConfig, fsdp: int, tp: int) -> None:
    """By Tunix's shardings."""
    shape = Shape.of(model)
    over_tp = {
        "key heads": shape.kv_heads,
        "hidden size": shape.width,
        "MLP width": shape.mlp_width,
        "vocabulary": shape.vocab_size,
        "head size": shape.head_dim if model.model_type != "qwen2" else 0,
    }
    over_fsdp = {"hidden size": shape.width, "experts": shape.experts or 0}
    for axis, parts, sizes in (("fsdp", fsdp, over_fsdp), ("tp", tp, over_tp)):
        for name, size in sizes.items():
            if size % parts:
                raise Unavailable(
                    f"{axis}={parts} does not divide the model's {name}, {size}; "
                    "choose another hardware.mesh"
                )


def _require_weights(model: ModelConfig) -> None:
    source = weights_source(model)
    if source is None:
        advice = f"; hf download {model.repo} prints one" if model.repo else ""
        raise InputError(f"model.weights=pretrained: add model.id= with their folder{advice}")
    if not any(Path(source).glob("*.safetensors")):
        raise InputError(f"model.id={source}: is no folder with *.safetensors")
    require_stored_shape(model, source)
    _require_faithful(model, source)


def _require_faithful(model: ModelConfig, source: str) -> None:
    """Tunix would load these and compute another model, in the reference too."""
    fields = language_fields(source)
    fields |= fields["rope_parameters"]
    fixed = {"rope_type": "default", "use_sliding_window": False, "hidden_act": "silu"}
    if model.model_type != "qwen2":
        fixed |= {"rope_theta": ROPE_THETA, "attention_bias": False, "norm_topk_prob": True}
    for key, value in fixed.items():
        if fields.get(key, value) != value:
            raise InputError(
                f"model.id={source}: has {key}={fields[key]}, and Tunix's {model.model_type} "
                f"computes with {value}; model.weights=random times the same shapes"
            )
