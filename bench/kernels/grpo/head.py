"""The LM head, a chunk of tokens at a time: log-probs and, in the same pass, both gradients.

With z the logits over the temperature and t the target, a chunk holds only
E[i, j] = exp(z[i, j] - shift[i]), with zero at j = t. The gradient by the logits is then

    spread[i] * E[i, j]   away from the target, with spread = -upstream / (T * sum of exps)
    pull[i]               at the target,        with pull = upstream * (1 - p[t]) / T

Both factors are one number a row, so they scale the small operands of the backward GEMMs and no
pass over E is needed. The targets' part, usually the largest, is added to the weight gradient once
at the end, so it escapes the rounding of the sum over chunks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from bench.kernels.grpo import torch_ops

MAX_CHUNK_TOKENS = 2048
MAX_CHUNK_BYTES = 640 * 2**20
TILE_TOKENS = 128

# (log-probs, positions) -> d loss / d log-probs
Upstream = Callable[[Tensor, Tensor], Tensor]


def select_ops(weight: Tensor) -> ModuleType:
    """Triton where its tensor cores and 16-byte tile loads apply; otherwise PyTorch."""
    if (
        weight.is_cuda
        and weight.element_size() == 2
        and weight.shape[1] % 8 == 0
        and weight.data_ptr() % 16 == 0
        and torch.cuda.get_device_capability(weight.device)[0] >= 8
    ):
        from bench.kernels.grpo import triton_ops

        return triton_ops
    return torch_ops


@dataclass(frozen=True)
class Head:
    """`positions` index the flattened [B, S] grid; each method fills `logps` there."""

    hidden: Tensor  # [B, S, H]
    weight: Tensor  # [V, H], contiguous
    token_ids: Tensor  # [B, S]
    temperature: float
    accumulate_fp32: bool
    chunk_tokens: int | None

    def score(self, positions: Tensor, logps: Tensor) -> None:
        ops = select_ops(self.weight)
        for chunk in self._chunks(positions):
            logps.put_(chunk, self._softmax(ops, chunk, None)[2])

    def differentiate(
        self,
        positions: Tensor,
        logps: Tensor,
        upstream: Upstream,
        needs_hidden: bool,
        needs_weight: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients by `hidden` and `weight` that are asked for."""
        ops = select_ops(self.weight)
        weight = self.weight
        vocab_size = weight.shape[0]
        chunks = self._chunks(positions)
        grad_hidden = self.hidden.new_zeros(self.hidden.shape) if needs_hidden else None
        if not chunks:
            return grad_hidden, torch.zeros_like(weight) if needs_weight else None

        # Rows start on 128-byte lines, which tile stores and cuBLAS's fast kernels need.
        buffer = weight.new_empty(len(chunks[0]), _round_up(vocab_size, 64))
        total_dtype = torch.float32 if self.accumulate_fp32 else weight.dtype
        grad_weight = torch.empty_like(weight, dtype=total_dtype) if needs_weight else None
        pulls = []
        for index, chunk in enumerate(chunks):
            exps = buffer[: len(chunk), :vocab_size]
            rows, targets, chunk_logps, exp_sums = self._softmax(ops, chunk, exps)
            logps.put_(chunk, chunk_logps)
            slope = upstream(chunk_logps, chunk) / -self.temperature
            spread, pull = slope / exp_sums, slope * chunk_logps.expm1()
            pulls.append(pull)
            if grad_hidden is not None:
                ops.write_hidden_rows(
                    grad_hidden, chunk, exps @ weight, spread, weight, targets, pull
                )
            if grad_weight is not None:
                _add_product(grad_weight, exps.T, rows.mul_(spread[:, None]), overwrite=index == 0)
        del buffer, exps  # an fp32 total is about to be copied

        if grad_weight is None:
            return grad_hidden, None
        targets = self.token_ids.take(positions)
        ops.add_target_rows(grad_weight, targets, self.hidden, positions, torch.cat(pulls))
        return grad_hidden, grad_weight.to(weight.dtype)

    def _softmax(
        self, ops: ModuleType, chunk: Tensor, exps: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Fills `exps`; returns hidden rows, targets, log-probs and the sums of exps."""
        scale = 1 / self.temperature
        rows, targets, target_logits = ops.gather(
            self.hidden, self.weight, self.token_ids, chunk, scale
        )
        # The shift is the target's logit, raised to the row's maximum where that lies more than
        # `headroom` above it. e^40 leaves bf16 and fp32 room for the sums and for 1 / sum.
        headroom = 0.0 if exps is not None and exps.dtype == torch.float16 else 40.0
        others, raised = ops.exponentiate(
            rows, self.weight, targets, target_logits, scale, headroom, exps
        )
        # Summing without the target keeps 1 - p exact for confident tokens.
        logps = -torch.nn.functional.softplus(others.log() + raised)
        return rows, targets, logps, others + (-raised).exp()

    def _chunks(self, positions: Tensor) -> tuple[Tensor, ...]:
        """Chunks of near-equal size: a short last one would pay a whole pass over the weight."""
        if not len(positions):
            return ()
        if self.chunk_tokens:
            return positions.split(self.chunk_tokens)
        affordable = MAX_CHUNK_BYTES // (self.weight.shape[0] * self.weight.element_size())
        limit = min(MAX_CHUNK_TOKENS, max(1, affordable // TILE_TOKENS) * TILE_TOKENS)
        count = -(-len(positions) // limit)
        return positions.split(_round_up(-(-len(positions) // count), TILE_TOKENS))


def _add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool) -> None:
    """total (+)= left @ right, without rounding the product first."""
    beta = 0 if overwrite else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        right = right.float()
        block = torch_ops.VOCAB_BLOCK
        for total_block, left_block in zip(total.split(block), left.split(block), strict=True):
            total_block.addmm_(left_block.float(), right, beta=beta)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
