"""The schema of a `conf/model` file."""

from dataclasses import dataclass, fields

from omegaconf import MISSING

from bench.core.errors import require_choice, require_range

MAX_DIMENSION = 2**30
RANDOM, PRETRAINED = "random", "pretrained"


@dataclass
class ModelConfig:
    name: str = MISSING
    hidden_size: int = MISSING  # what the LM head reads
    vocab_size: int = MISSING
    tiny: bool = False  # selects the workload's small default sizes
    id: str | None = None  # the hub name or folder that the shapes, or real weights, are read from
    repo: str | None = None  # where a preset's real weights are, unless `id` says otherwise
    weights: str = RANDOM

    # For workloads that run the whole model, under transformers' names.
    model_type: str | None = None
    num_hidden_layers: int | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None  # by default, one for each head
    head_dim: int | None = None  # by default, the layers' width over the heads
    intermediate_size: int | None = None  # by default, four times that width
    max_position_embeddings: int | None = None
    tie_word_embeddings: bool | None = None
    layer_width: int | None = None  # where OPT's layers are wider than `hidden_size`
    do_layer_norm_before: bool | None = None  # OPT's

    # For workloads that build a mixture of experts from its shapes.
    num_experts: int | None = None
    num_experts_per_tok: int | None = None
    moe_intermediate_size: int | None = None  # of one expert

    def attention_shape(self) -> tuple[int, int, int]:
        """The heads, the key heads and their size, with the defaults filled in."""
        width, heads = self.layer_width or self.hidden_size, self.num_attention_heads or 1
        return heads, self.num_key_value_heads or heads, self.head_dim or width // heads

    def validate(self) -> None:
        require_choice("model.weights", self.weights, [RANDOM, PRETRAINED])
        require_range("model.vocab_size", self.vocab_size, 2, MAX_DIMENSION)
        for name, value in vars(self).items():
            if type(value) is int:
                require_range(f"model.{name}", value, 1, MAX_DIMENSION)


HEAD_KEYS = ("hidden_size", "vocab_size")
_SOURCE_KEYS = ("name", "tiny", "id", "repo", "weights")
EXPERT_KEYS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
SHAPE_KEYS = tuple(
    entry.name for entry in fields(ModelConfig) if entry.name not in (*_SOURCE_KEYS, *EXPERT_KEYS)
)
