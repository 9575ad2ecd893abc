"""A decoder-only transformer's sizes, and the counts that follow from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from bench.core.architecture import Attention, Counts, count_model
from bench.core.hub import language_fields
from bench.core.model import ModelConfig

TWO_MATRIX_MLPS = ("opt", "gpt2", "gpt_neo", "gpt_neox", "gptj", "bloom", "falcon", "phi")
# The families whose layers the sizes describe in full, unless the config sets one of these keys.
PLAIN_FAMILIES = ("qwen2", "qwen3", "qwen3_moe", "llama", "opt")
UNEVEN_LAYERS = ("use_sliding_window", "mlp_only_layers")


@dataclass(frozen=True)
class Shape:
    """Norms and biases, a thousandth of a real model, are left out of its counts."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # of one expert, where there are experts
    mlp_matrices: int
    experts: int | None
    chosen_experts: int | None
    embedding_width: int
    vocab_size: int
    tied: bool
    counted: Counts | None = None  # on transformers' model, where the sizes do not tell all
    is_exact: bool = True  # false where neither tells what a token costs

    @staticmethod
    def of(model: ModelConfig) -> "Shape":
        width, experts = model.layer_width or model.hidden_size, model.num_experts
        is_plain = _is_plain(model)
        counted = None if is_plain else count_model(model)
        return Shape(
            model.num_hidden_layers or 1,
            width,
            *model.attention_shape(),
            (experts and model.moe_intermediate_size) or model.intermediate_size or 4 * width,
            2 if model.model_type in TWO_MATRIX_MLPS else 3,
            experts,
            experts and min(experts, model.num_experts_per_tok or 1),
            model.hidden_size,
            model.vocab_size,
            bool(model.tie_word_embeddings),
            counted,
            is_exact=is_plain or bool(counted and counted.is_complete),
        )

    @property
    def head_parameters(self) -> int:
        return self.vocab_size * self.embedding_width

    @property
    def active_parameters(self) -> int:
        """Those that one token passes through before the head."""
        return self.counts.active_parameters

    @property
    def parameters(self) -> int:
        return self.counts.parameters

    @property
    def counts(self) -> Counts:
        both = 2 * self.layers * self.head_dim  # keys and values
        return self.counted or Counts(
            self._body_parameters(self.experts or 1) + self.head_parameters * (2 - self.tied),
            self._body_parameters(self.chosen_experts or 1),
            (Attention(math.inf, both * self.kv_heads, both * self.heads),),
        )

    def forward_flops(
        self, tokens: float, predictions: float, query_key_pairs: float | Callable[[float], float]
    ) -> float:
        """The pairs are those of every layer that attends, or a function of a layer's window."""
        pairs = query_key_pairs if callable(query_key_pairs) else lambda _: query_key_pairs
        products = tokens * self.active_parameters + predictions * self.head_parameters
        return 2 * (products + sum(pairs(a.window) * a.products for a in self.counts.attention))

    def _body_parameters(self, mlps: int) -> int:
        attention, router = 2 * (self.heads + self.kv_heads) * self.head_dim, self.experts or 0
        layer = self.width * (attention + router + mlps * self.mlp_matrices * self.mlp_width)
        projections = 2 * self.width * self.embedding_width * (self.width != self.embedding_width)
        return self.layers * layer + projections


def _is_plain(model: ModelConfig) -> bool:
    if not model.id:
        return True
    fields = language_fields(model.id)
    is_uneven = any(map(fields.get, UNEVEN_LAYERS)) or fields.get("decoder_sparse_step", 1) != 1
    return model.model_type in PLAIN_FAMILIES and not is_uneven
