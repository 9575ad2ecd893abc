"""A dense decoder's sizes, and the least work that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.core.model import ModelConfig
from bench.core.workload import PhaseWork, Work

TWO_MATRIX_MLPS = ("opt", "gpt2", "gpt_neo", "gpt_neox", "gptj", "bloom", "falcon", "phi")


@dataclass(frozen=True)
class Shape:
    """Norms and biases, a thousandth of a real model, are left out."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    mlp_matrices: int
    embedding_width: int
    vocab_size: int
    tied: bool
    value_bytes: int

    @staticmethod
    def of(model: ModelConfig, value_bytes: int = 2) -> "Shape":
        width = model.layer_width or model.hidden_size
        return Shape(
            model.num_hidden_layers or 1,
            width,
            *model.attention_shape(),
            model.intermediate_size or 4 * width,
            2 if model.model_type in TWO_MATRIX_MLPS else 3,
            model.hidden_size,
            model.vocab_size,
            bool(model.tie_word_embeddings),
            value_bytes,
        )

    @property
    def body_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        layer = self.width * (attention + self.mlp_matrices * self.mlp_width)
        projections = 2 * self.width * self.embedding_width * (self.width != self.embedding_width)
        return self.layers * layer + projections

    @property
    def head_parameters(self) -> int:
        return self.vocab_size * self.embedding_width

    @property
    def parameters(self) -> int:
        return self.body_parameters + self.head_parameters * (1 if self.tied else 2)

    def work(self, prompt_lengths: Sequence[int], new_tokens: int, scored: bool) -> Work:
        rows, prompted, steps = len(prompt_lengths), sum(prompt_lengths), new_tokens - 1
        weight_bytes = (self.body_parameters + self.head_parameters) * self.value_bytes
        token_bytes = 2 * self.layers * self.kv_heads * self.head_dim * self.value_bytes  # cached
        prompt_pairs = sum(length * (length + 1) // 2 for length in prompt_lengths)
        step_pairs = steps * prompted + rows * steps * (steps + 1) // 2
        prefill_flops = self._flops(prompted, rows, prompt_pairs)
        decode_flops = self._flops(rows * steps, rows * steps, step_pairs)
        phases = {"prefill": PhaseWork(prefill_flops, weight_bytes + prompted * token_bytes)}
        if steps:
            step_bytes = steps * weight_bytes + step_pairs * token_bytes
            phases["decode"] = PhaseWork(decode_flops, step_bytes, steps)
        if scored:
            phases["score"] = PhaseWork(prefill_flops + decode_flops, weight_bytes)
        cache_bytes = (prompted + rows * steps) * token_bytes
        return Work(
            flops=sum(phase.flops for phase in phases.values()),
            bytes_moved=sum(phase.bytes_moved for phase in phases.values()),
            bytes_resident=self.parameters * self.value_bytes + cache_bytes,
            counts={"tokens": rows * new_tokens},
            phases=phases,
        )

    def _flops(self, tokens: int, predictions: int, query_key_pairs: int) -> int:
        products = tokens * self.body_parameters + predictions * self.head_parameters
        return 2 * (products + 2 * query_key_pairs * self.layers * self.heads * self.head_dim)
