"""The LM head, a chunk of tokens at a time: log-probs and, in the same pass, both gradients.

With z the logits over the temperature and t the target, a chunk holds only
E[i, j] = exp(z[i, j] - shift[i]), with zero at j = t. The gradient by the logits is then

    spread[i] * E[i, j]   away from the target, with spread = -slope / (T * sum of exps)
    pull[i]               at the target,        with pull = slope * (1 - p[t]) / T

where slope is d loss / d log-prob. Both factors are one number a row, so they scale the small
operands of the backward GEMMs and no pass over E is needed. The targets' part, usually the largest,
is added to the weight gradient once at the end, so it escapes the rounding of the sum over chunks.

The GPU idles until the first GEMM is launched, so all that can wait is made on first use.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType

import torch
from torch import Tensor

from bench.kernels.grpo import torch_ops
from bench.kernels.grpo.objective import Objective

MAX_CHUNK_TOKENS = 2048
MAX_CHUNK_BYTES = 640 * 2**20
TILE_TOKENS = 128


def select_ops(weight: Tensor) -> ModuleType:
    """Triton where its tensor cores and 16-byte tile loads apply; otherwise PyTorch."""
    aligned = weight.shape[1] % 8 == 0 and weight.data_ptr() % 16 == 0
    if weight.is_cuda and weight.element_size() == 2 and aligned:
        return _ops_of_gpu(weight.device)
    return torch_ops


@cache
def _ops_of_gpu(device: torch.device) -> ModuleType:
    if torch.cuda.get_device_capability(device)[0] < 8:
        return torch_ops
    from bench.kernels.grpo import triton_ops

    return triton_ops


@dataclass(frozen=True)
class Head:
    """One pass over a batch. `positions` index the flattened [B, S] grid."""

    hidden: Tensor  # [B, S, H]
    weight: Tensor  # [V, H], contiguous
    token_ids: Tensor  # [B, S]
    temperature: float
    accumulate_fp32: bool
    chunk_tokens: int | None

    @cached_property
    def ops(self) -> ModuleType:
        return select_ops(self.weight)

    @cached_property
    def logps(self) -> Tensor:
        """[B, S], filled at the positions visited so far."""
        return self.hidden.new_zeros(self.token_ids.shape, dtype=torch.float32)

    @cached_property
    def slopes(self) -> Tensor:
        """[B, S], filled at the positions differentiated so far."""
        return torch.zeros_like(self.logps)

    def score(self, positions: Tensor) -> None:
        for chunk in self._chunks(positions):
            _, _, sums, raised = self._exponentiate(chunk, None)
            self.ops.write_logps(self.logps, chunk, sums, raised)

    def differentiate(
        self, positions: Tensor, source: Objective | Tensor, needs_hidden: bool, needs_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients by `hidden` and `weight`, from an objective or from [B, S] slopes."""
        ops, weight = self.ops, self.weight
        vocab_size = weight.shape[0]
        chunks = self._chunks(positions)
        if not chunks:
            return (
                self.hidden.new_zeros(self.hidden.shape) if needs_hidden else None,
                torch.zeros_like(weight) if needs_weight else None,
            )

        # Rows start on 128-byte lines, which tile stores and cuBLAS's fast kernels need.
        buffer = weight.new_empty(len(chunks[0]), _round_up(vocab_size, 64))
        grad_hidden = grad_weight = None
        pulls = []
        for index, chunk in enumerate(chunks):
            exps = buffer[: len(chunk), :vocab_size]
            rows, targets, sums, raised = self._exponentiate(chunk, exps)
            spread, pull = ops.weigh_rows(
                rows, self.logps, self.slopes, chunk, sums, raised, source, 1 / self.temperature
            )
            pulls.append(pull)
            if needs_hidden:
                if grad_hidden is None:
                    grad_hidden = self.hidden.new_zeros(self.hidden.shape)
                ops.write_hidden_rows(grad_hidden, chunk, exps, spread, weight, targets, pull)
            if needs_weight:
                if grad_weight is None:
                    dtype = torch.float32 if self.accumulate_fp32 else weight.dtype
                    grad_weight = torch.empty_like(weight, dtype=dtype)
                _add_product(grad_weight, exps.T, rows, overwrite=index == 0)
        del buffer, exps  # an fp32 total is about to be copied

        if grad_weight is None:
            return grad_hidden, None
        targets = self.token_ids.take(positions)
        ops.add_target_rows(grad_weight, targets, self.hidden, positions, torch.cat(pulls))
        return grad_hidden, grad_weight.to(weight.dtype)

    def _exponentiate(self, chunk: Tensor, exps: Tensor | None) -> tuple[Tensor, ...]:
        """Fills `exps`; returns the hidden rows, the targets, the partial sums and `raised`."""
        scale = 1 / self.temperature
        rows, targets, target_logits, raised = self.ops.gather(
            self.hidden, self.weight, self.token_ids, chunk, scale
        )
        # The shift is the target's logit, raised to the row's maximum where that lies more than
        # `headroom` above it. e^40 leaves bf16 and fp32 room for the sums and for 1 / sum.
        headroom = 0.0 if exps is not None and exps.dtype == torch.float16 else 40.0
        sums = self.ops.exponentiate(
            rows, self.weight, targets, target_logits, raised, scale, headroom, exps
        )
        return rows, targets, sums, raised

    def _chunks(self, positions: Tensor) -> tuple[Tensor, ...]:
        """Chunks of near-equal size: a short last one would pay a whole pass over the weight."""
        tokens = positions.shape[0]
        if not tokens:
            return ()
        if self.chunk_tokens:
            return positions.split(self.chunk_tokens)
        affordable = MAX_CHUNK_BYTES // (self.weight.shape[0] * self.weight.element_size())
        limit = min(MAX_CHUNK_TOKENS, max(1, affordable // TILE_TOKENS) * TILE_TOKENS)
        count = -(-tokens // limit)
        return positions.split(_round_up(-(-tokens // count), TILE_TOKENS))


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
