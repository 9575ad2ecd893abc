"""Liger's two GRPO losses, which can drop only whole columns of [B, T], and its log-probs."""

import os
from importlib.util import find_spec

import torch
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
from liger_kernel.transformers.grpo_loss import triton_grpo_loss
from torch import Tensor

from bench.backends.torch.compiler import require_compiler
from bench.core.errors import Unavailable
from bench.workloads.grpo_loss.objective import Batch, Objective, loss_through, transformed


class FusedLinear:
    def __init__(self, chunk: int, compiled: bool, autocast: bool = True) -> None:
        if compiled:
            require_compiler()
        self._chunk, self._compiled, self._autocast = chunk, compiled, autocast

    def setup(self, batch: Batch, objective: Objective) -> None:
        self._loss = LigerFusedLinearGRPOLoss(
            beta=objective.beta,
            compiled=self._compiled,
            use_ref_model=objective.beta != 0,
            chunk_size=self._chunk,
            epsilon_low=objective.epsilon_low,
            epsilon_high=objective.epsilon_high,
            loss_type=objective.loss_type,
            max_completion_length=objective.max_completion_length,
            importance_sampling_level=objective.importance_level,
        )

    def __call__(self, batch: Batch, objective: Objective) -> Tensor:
        _refuse(batch, "softcap")
        self._loss.temperature = objective.temperature / batch.logit_scale
        columns = _columns(batch)
        # Without autocast, its backward GEMMs are fp32. In fp16 their operands would underflow,
        # because it makes the gradients before any loss scale reaches it.
        autocast = self._autocast and batch.weight.dtype == torch.bfloat16
        with torch.autocast(batch.weight.device.type, torch.bfloat16, enabled=autocast):
            loss: Tensor = self._loss(
                batch.hidden.index_select(1, columns),
                batch.weight,
                batch.token_ids[:, columns],
                batch.mask[:, columns],
                batch.advantages,
                bias=batch.bias,
                ref_per_token_logps=batch.ref_logps[:, columns] if objective.beta else None,
                old_per_token_logps=batch.old_logps[:, columns],
                num_items_in_batch=objective.num_items_in_batch,
            )[0]
        return loss


def on_logits(batch: Batch, objective: Objective) -> Tensor:
    columns = _columns(batch)
    # It expects a model's logits, whose last position predicts nothing.
    hidden = batch.hidden.index_select(1, torch.cat([columns, columns[-1:]]))
    logits = torch.nn.functional.linear(hidden, batch.weight, batch.bias)
    temperature = objective.temperature / batch.logit_scale
    if batch.softcap is not None:  # in PyTorch, as the model would apply it
        temperature = objective.temperature
        logits = transformed(logits, 1.0, batch.logit_scale, batch.softcap)
    loss: Tensor = triton_grpo_loss(
        logits,
        batch.old_logps.index_select(1, columns),
        batch.ref_logps.index_select(1, columns) if objective.beta else None,
        batch.token_ids.index_select(1, columns),
        batch.advantages,
        batch.mask.index_select(1, columns),
        temperature=temperature,
        beta=objective.beta,
        eps_low=objective.epsilon_low,
        eps_high=objective.epsilon_high,
        inplace=True,
        loss_type=objective.loss_type,
        max_completion_length=objective.max_completion_length,
        importance_sampling_level=objective.importance_level,
        reduce=True,
        num_items_in_batch=objective.num_items_in_batch,
    )[0]
    return loss


class ScaledCrossEntropy:
    def __init__(self, accumulate_fp32: bool) -> None:
        from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction  # from 0.8.2

        # Its check of the token ids waits for the GPU.
        os.environ.setdefault("LIGER_SCALED_CE_SM90_VALIDATE_TARGETS", "0")
        self._losses = LigerFusedLinearScaledCrossEntropyFunction.apply
        self._accumulator = torch.float32 if accumulate_fp32 else None

    def setup(self, batch: Batch, objective: Objective) -> None:
        """Elsewhere than on Hopper, it falls back to PyTorch by itself."""
        _refuse(batch, "bias", "softcap")
        if batch.weight.is_cuda and torch.cuda.get_device_capability() == (9, 0):
            if batch.weight.dtype != torch.bfloat16:
                raise Unavailable("its Hopper kernel needs dtype=bf16")
            if not find_spec("cutlass"):
                raise Unavailable("its Hopper kernel needs: pip install 'liger-kernel[cutedsl]'")

    def __call__(self, batch: Batch, objective: Objective) -> Tensor:
        return loss_through(self._logps, batch, objective)

    def _logps(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        logit_scale: float = 1.0,
    ) -> Tensor:
        if not len(targets):  # it cannot take none
            return (hidden @ weight.T).sum(1).float()
        losses: Tensor = self._losses(
            hidden, weight, targets, temperature / logit_scale, accum_dtype=self._accumulator
        )
        return -losses


def _refuse(batch: Batch, *lacking: str) -> None:
    for name in batch.transforms():
        if name in lacking:
            raise Unavailable(f"it takes no {name}, which this model's head has")


def _columns(batch: Batch) -> Tensor:
    if batch.drop_masked:
        columns = batch.mask.any(0).nonzero()[:, 0]
        return columns if len(columns) else columns.new_zeros(1)  # it cannot take none
    return torch.arange(batch.mask.shape[1], device=batch.mask.device)
