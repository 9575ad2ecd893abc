"""What every workload that builds a whole model asks of its settings."""

from collections.abc import Iterable
from dataclasses import replace

from bench.core.errors import InputError
from bench.core.hub import absent_sizes, lacks, stored_shape
from bench.core.model import ModelConfig
from bench.core.shape import Shape

MAX_LAYERS = 10_000


def require_layers(model: ModelConfig, other_keys: Iterable[str] = ()) -> None:
    if model.id and (absent := [k for k in absent_sizes(model.id) if getattr(model, k) is None]):
        raise lacks(model.id, absent[0])
    for key in ("model_type", "num_hidden_layers", "num_attention_heads", *other_keys):
        if getattr(model, key) is None:
            raise InputError(f"model.{key}: this workload needs it, and {model.name} has none")
    if (layers := model.num_hidden_layers or 1) > MAX_LAYERS:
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
    both = (replace(model, id=None), ModelConfig(**stored_shape(source)))
    asked, found = (vars(Shape.of(m)) | {"model_type": m.model_type} for m in both)
    for key in asked:
        if asked[key] != found[key]:
            raise InputError(
                f"model.weights=pretrained: {source} has {key}={found[key]}, and the point "
                f"{asked[key]}; model=hf takes a model as it is"
            )
