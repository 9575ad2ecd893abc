"""A Qwen model's sizes, and the work and memory that follow from them."""

from dataclasses import dataclass

from bench.core.model import ModelConfig
from bench.workloads.sequence_packing.lengths import Lengths


@dataclass(frozen=True)
class Shape:
    """Norms and biases, a thousandth of a real model, are left out."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # of one expert, where there are experts
    experts: int | None
    chosen_experts: int | None
    vocab_size: int
    tied: bool

    @staticmethod
    def of(model: ModelConfig) -> "Shape":
        mlp_width = model.moe_intermediate_size if model.num_experts else model.intermediate_size
        return Shape(
            model.num_hidden_layers or 1,
            model.hidden_size,
            *model.attention_shape(),
            mlp_width or 4 * model.hidden_size,
            model.num_experts,
            model.num_experts and model.num_experts_per_tok,
            model.vocab_size,
            bool(model.tie_word_embeddings),
        )

    @property
    def parameters(self) -> int:
        return self._body(self.experts or 1) + self.vocab_size * self.width * (2 - self.tied)

    def forward_flops(self, lengths: Lengths) -> float:
        """Of real tokens: each sequence's causal pairs, and logits for the completions only."""
        totals = lengths.totals.astype(float)
        products = totals.sum() * self._body(self.chosen_experts or 1)
        products += float(lengths.completions.sum()) * self.vocab_size * self.width
        pairs = (totals * (totals + 1) / 2).sum()
        return float(2 * (products + 2 * pairs * self.layers * self.heads * self.head_dim))

    def _body(self, mlps: int) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return (
            self.layers * self.width * (attention + 3 * mlps * self.mlp_width + (self.experts or 0))
        )
