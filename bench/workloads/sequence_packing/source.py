"""Which models Tunix can build, on which meshes, and where their weights are. No framework here."""

from pathlib import Path

from bench.core.errors import InputError, Unavailable
from bench.core.hub import model_shape
from bench.core.model import EXPERT_KEYS, PRETRAINED, SHAPE_KEYS, ModelConfig
from bench.workloads.sequence_packing.shape import Shape

FAMILIES = ("qwen2", "qwen3", "qwen3_moe")
MAX_LAYERS = 10_000


def weights_source(model: ModelConfig) -> str | None:
    """The folder; None for random weights."""
    return str(Path(model.id).expanduser()) if model.id and model.weights == PRETRAINED else None


def require_usable(model: ModelConfig) -> None:
    if model.model_type not in FAMILIES:
        raise InputError(
            f"model={model.name}: is of type {model.model_type}, and sequence_packing runs "
            f"{', '.join(FAMILIES)}"
        )
    is_mixture = model.model_type == "qwen3_moe"
    for key in ("num_hidden_layers", "num_attention_heads", *EXPERT_KEYS * is_mixture):
        if getattr(model, key) is None:
            raise InputError(f"model.{key}: this workload needs it, and {model.name} has none")
    shape = Shape.of(model)
    if shape.experts and not is_mixture:
        raise InputError(f"model.num_experts={shape.experts}: needs model.model_type=qwen3_moe")
    if (shape.chosen_experts or 0) > (shape.experts or 0):
        raise InputError(f"model.num_experts_per_tok: must be at most {shape.experts}")
    if shape.layers > MAX_LAYERS:
        raise InputError(f"model.num_hidden_layers={shape.layers}: must be at most {MAX_LAYERS}")
    if shape.heads % shape.kv_heads:
        raise InputError(f"model.num_key_value_heads={shape.kv_heads}: must divide {shape.heads}")
    if shape.head_dim % 2 or not shape.head_dim:
        raise InputError(f"model.head_dim: is {shape.head_dim}, and RoPE needs an even size")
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
    keys = (*SHAPE_KEYS, *EXPERT_KEYS)
    stored = ModelConfig(**{key: model_shape(source, key) for key in keys})  # type: ignore[arg-type]
    asked, found = (vars(Shape.of(m)) | {"model_type": m.model_type} for m in (model, stored))
    for key in asked:
        if asked[key] != found[key]:
            raise InputError(
                f"model.weights=pretrained: {source} has {key}={found[key]}, and the point "
                f"{asked[key]}; model=hf takes a model as it is"
            )
