"""The private parts of JAX and Tunix that the packed step uses."""

from types import ModuleType
from typing import Any


def cudnn_attention() -> ModuleType:
    """Returns JAX's own module, because the wrapper in `jax.nn` takes no offsets."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


def qwen2_waves(positions: Any, head_dim: int, rope_theta: float) -> Any:
    """Returns the sines and cosines that Tunix's Qwen2 rotates its heads by."""
    from tunix.models.qwen2.model import _generate_pos_embeddings

    return _generate_pos_embeddings(positions, head_dim, rope_theta)
