"""What every workload that builds a whole model asks of its settings."""

from collections.abc import Iterable
from typing import Any

from bench.core.errors import InputError
from bench.core.hub import model_shape
from bench.core.model import EXPERT_KEYS, SHAPE_KEYS, ModelConfig
from bench.core.shape import Shape

MAX_LAYERS = 10_000


def require_layers(model: ModelConfig, other_keys: Iterable[str] = ()) -> None:
    for key in ("model_type", "num_hidden_layers", "num_attention_heads", *other_keys):
        if getattr(model, key) is None:
            raise InputError(f"model.{key}: this workload needs it, and {model.name} has none")
    if (layers := Shape.of(model).layers) > MAX_LAYERS:
        raise InputError(f"model.num_hidden_layers={layers}: must be at most {MAX_LAYERS}")


def require_rotary_heads(model: ModelConfig) -> None:
    """For Llama's kind of layer, which Qwen has too."""
    shape = Shape.of(model)
    if shape.heads % shape.kv_heads:
        raise InputError(f"model.num_key_value_heads={shape.kv_heads}: must divide {shape.heads}")
    if shape.head_dim % 2 or not shape.head_dim:
        raise InputError(f"model.head_dim: is {shape.head_dim}, and RoPE needs an even size")
    if model.layer_width or model.do_layer_norm_before is not None:
        raise InputError("model.layer_width and model.do_layer_norm_before: are OPT's alone")


def require_stored_shape(model: ModelConfig, source: str) -> None:
    """That the weights of this hub model or folder fit the point."""
    values: dict[str, Any] = {key: model_shape(source, key) for key in (*SHAPE_KEYS, *EXPERT_KEYS)}
    asked, found = (
        vars(Shape.of(m)) | {"model_type": m.model_type} for m in (model, ModelConfig(**values))
    )
    for key in asked:
        if asked[key] != found[key]:
            raise InputError(
                f"model.weights=pretrained: {source} has {key}={found[key]}, and the point "
                f"{asked[key]}; model=hf takes a model as it is"
            )
