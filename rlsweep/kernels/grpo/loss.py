"""`fused_grpo_loss` and its place in autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlsweep.kernels.grpo.arguments import check_advantages, check_objective, read_inputs
from rlsweep.kernels.grpo.head import Head, recompute_gradients, select_workspace, without_autocast
from rlsweep.kernels.grpo.objective import Objective, is_per_token
from rlsweep.kernels.grpo.workspace import Inputs, Slopes


class GrpoOutput(NamedTuple):
    loss: Tensor  # fp32 scalar
    logps: Tensor  # [B, S] fp32, zero where masked
    clip_fraction: Tensor  # the share of unmasked tokens whose ratio was clipped
    kl: Tensor  # the mean k3 estimate over unmasked tokens; zero without ref_logps


@torch.compiler.disable  # its shapes depend on the mask's values
def fused_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    advantages: Tensor,
    old_logps: Tensor | None = None,
    ref_logps: Tensor | None = None,
    temperature: float = 1.0,
    epsilon_low: float = 0.2,
    epsilon_high: float = 0.2,
    beta: float = 0.0,
    loss_type: str = "grpo",
    *,
    importance_level: str = "token",
    max_completion_length: int | None = None,
    num_items_in_batch: float | Tensor | None = None,
    accumulate_fp32: bool = False,
    chunk_tokens: int | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    use_bias_correction_kl: bool = False,
    tma: bool = True,
) -> GrpoOutput:
    """The GRPO loss of the logits of `fused_logprobs`, which are never held whole.

    `loss` and `logps` are differentiable by `hidden`, `weight` and `bias`; all else is a constant.

    Args:
        hidden: [B, S, H]. `hidden[b, s]` predicts `token_ids[b, s]`; nothing is shifted.
        weight: [V, H], of the same type as `hidden` unless under autocast or a DTensor.
        token_ids: [B, S].
        mask: [B, S], non-zero for the tokens that count. The others' values have no effect.
        advantages: [B], or [B, S] for one to each token.
        old_logps: [B, S] of the sampling policy; None means on-policy, a ratio of one.
        ref_logps: [B, S] of the reference policy, needed when `beta` is not zero.
        loss_type: "grpo", "bnpo", "dr_grpo" or "dapo".
        importance_level: "token" or "sequence".
        max_completion_length: the constant of "dr_grpo"; S by default.
        num_items_in_batch: the normaliser of "dapo"; this batch's unmasked tokens by default.
        accumulate_fp32: sum the weight gradient over chunks in fp32, for 4 * V * H bytes.
        chunk_tokens: the most tokens whose logits are held at once; by default 2048 or 640 MiB.
        bias, logit_scale, softcap, tma: as for `fused_logprobs`.
        use_bias_correction_kl: multiply each token's KL term by its ratio, as TRL does by default.
    """
    inputs = read_inputs(
        hidden, weight, bias, token_ids, mask,
        temperature, logit_scale, softcap, accumulate_fp32, chunk_tokens, tma,
    )  # fmt: skip
    check_advantages(advantages, mask)

    training = inputs.needs_gradients
    early = training and is_per_token(importance_level, old_logps, advantages)
    # fp16 gradients underflow without the loss scale, which only backward is told.
    early = early and inputs.hidden.dtype != torch.float16
    # Without the KL term, a token of zero advantage has a log-prob but no gradient.
    movers = advantages.contiguous() if early and not beta else None
    with torch.cuda.device_of(hidden):
        head = Head(inputs, mask, movers, keep=early)  # the GPU is at work from here on
        objective = Objective(
            mask,
            advantages.float().contiguous(),
            None if old_logps is None else old_logps.float().contiguous(),
            None if ref_logps is None else ref_logps.float().contiguous(),
            epsilon_low,
            epsilon_high,
            beta,
            loss_type,
            importance_level,
            max_completion_length,
            num_items_in_batch,
            bool(use_bias_correction_kl),
        )
        check_objective(objective)
        return GrpoOutput(*_FusedGrpo.apply(*inputs[:3], head, objective, training, early))


class _FusedGrpo(torch.autograd.Function):
    """Forward finishes the loss's gradients if `early`; backward recomputes in any other case."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        objective: Objective,
        training: bool,
        early: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        with without_autocast(hidden):
            ctx.gradients = slopes = lifts = None
            if early:
                slopes, ctx.gradients = head.differentiate(objective, ctx.needs_input_grad[:3])
            else:
                lifts = head.score().lifts
                slopes = objective.derivative(head.logps) if training else None
            loss, clip_fraction, kl = head.evaluate(objective)

        # Tensors go through save_for_backward alone, so that autograd frees and guards them.
        ctx.save_for_backward(
            hidden, weight, bias, head.inputs.token_ids, objective.mask, slopes, lifts
        )
        ctx.settings = head.inputs[4:]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(clip_fraction, kl)
        return loss, head.logps, clip_fraction, kl

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_loss: Tensor | None, grad_logps: Tensor | None, *unused: None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, token_ids, mask, slopes, lifts = ctx.saved_tensors
        # Given away, not kept: autograd then adopts them as `.grad` without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        with torch.cuda.device_of(hidden), without_autocast(hidden):
            if gradients is not None and grad_loss is not None and grad_logps is None:
                for gradient in gradients:
                    if gradient is not None:
                        select_workspace(weight).scale_in_place(gradient, grad_loss)
            else:
                del gradients
                slopes = torch.zeros_like(slopes) if grad_loss is None else slopes * grad_loss
                if grad_logps is not None:
                    slopes = slopes + torch.where(mask, grad_logps, 0.0)
                inputs = Inputs(hidden, weight, bias, token_ids, *ctx.settings)
                known = Slopes(slopes.contiguous(), lifts)
                gradients = recompute_gradients(inputs, known, ctx.needs_input_grad[:3])
        return *gradients, None, None, None, None
