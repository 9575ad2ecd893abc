"""A decoder-only transformer's sizes, and the counts that follow from them."""

from dataclasses import dataclass

from bench.core.model import ModelConfig

TWO_MATRIX_MLPS = ("opt", "gpt2", "gpt_neo", "gpt_neox", "gptj", "bloom", "falcon", "phi")


@dataclass(frozen=True)
class Shape:
    """All layers count alike. Norms and biases, a thousandth of a real model, are left out."""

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

    @staticmethod
    def of(model: ModelConfig) -> "Shape":
        width, experts = model.layer_width or model.hidden_size, model.num_experts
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
        )

    @property
    def head_parameters(self) -> int:
        return self.vocab_size * self.embedding_width

    @property
    def active_parameters(self) -> int:
        """Those that one token passes through before the head."""
        return self._body_parameters(self.chosen_experts or 1)

    @property
    def parameters(self) -> int:
        return self._body_parameters(self.experts or 1) + self.head_parameters * (2 - self.tied)

    def forward_flops(self, tokens: float, predictions: float, query_key_pairs: float) -> float:
        products = tokens * self.active_parameters + predictions * self.head_parameters
        return 2 * (products + 2 * query_key_pairs * self.layers * self.heads * self.head_dim)

    def _body_parameters(self, mlps: int) -> int:
        attention, router = 2 * (self.heads + self.kv_heads) * self.head_dim, self.experts or 0
        layer = self.width * (attention + router + mlps * self.mlp_matrices * self.mlp_width)
        projections = 2 * self.width * self.embedding_width * (self.width != self.embedding_width)
        return self.layers * layer + projections
