"""The LM head, a chunk of tokens at a time: log-probs and, in the same pass, the gradients."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property

import torch
from torch import Tensor

from rlsweep.kernels.grpo.objective import Objective
from rlsweep.kernels.grpo.torch_workspace import VOCAB_BLOCK, TorchWorkspace
from rlsweep.kernels.grpo.workspace import Inputs, Scores, Slopes, Workspace

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # by hidden, weight and bias


def select_workspace(weight: Tensor) -> type[Workspace]:
    """Triton where its tensor cores and 16-byte tile loads apply; otherwise PyTorch."""
    aligned = weight.shape[1] % 8 == 0 and weight.data_ptr() % 16 == 0
    if weight.is_cuda and weight.element_size() == 2 and aligned:
        return _workspace_of_gpu(weight.device)
    return TorchWorkspace


@cache
def _workspace_of_gpu(device: torch.device) -> type[Workspace]:
    if torch.cuda.get_device_capability(device)[0] < 8:
        return TorchWorkspace
    from rlsweep.kernels.grpo.triton_workspace import TritonWorkspace

    return TritonWorkspace


class Head:
    """One pass over a batch. Making it starts the first GEMM; all else waits until that runs."""

    def __init__(
        self,
        inputs: Inputs,
        mask: Tensor,
        movers: Tensor | None = None,
        keep: bool = False,
        with_entropy: bool = False,
        slopes: Slopes | None = None,
    ) -> None:
        """`keep` is for `differentiate`, which only scores the tokens whose `movers` is zero.

        Where the batch is one chunk, `differentiate` may follow `score`, and reuses its GEMM.
        """
        self.inputs = inputs
        self._is_scored = False  # before the slopes were known, so that some of them may be zero
        self._space = select_workspace(inputs.weight)(inputs, keep, with_entropy, slopes)
        self._space.start(mask, movers)

    @cached_property
    def logps(self) -> Tensor:
        return self.inputs.weight.new_zeros(self.inputs.token_ids.shape, dtype=torch.float32)

    def score(self) -> Scores:
        entropy = torch.zeros_like(self.logps) if self._space.with_entropy else None
        scores = Scores(self.logps, torch.zeros_like(self.logps), entropy)
        live, _ = self._listed
        for chunk in self._exponentiated(live, first_is_done=True):
            self._space.write_scores(chunk, scores)
        self._is_scored = True
        return scores

    def differentiate(
        self, source: Objective | Tensor, needs: Sequence[bool]
    ) -> tuple[Tensor, Gradients]:
        """From an objective or from [B, S] slopes: the slopes, and the gradients in `needs`."""
        space, bias, (needs_hidden, needs_weight, needs_bias) = self._space, self.inputs.bias, needs
        slopes, pulls = torch.zeros_like(self.logps), torch.empty_like(self.logps)
        live, idle = self._listed
        first_is_done = not self._is_scored or len(live) <= space.capacity
        for index, chunk in enumerate(self._exponentiated(live, first_is_done)):
            space.weigh_rows(chunk, source, self.logps, slopes, pulls)
            if needs_bias:
                spread = space.spread_of(chunk).to(space.rows.dtype)
                self._bias_total.add_(spread @ space.exps_of(len(chunk)))
            if source.can_flatten_tokens if isinstance(source, Objective) else self._is_scored:
                space.pack()
            if needs_hidden:
                space.mix(chunk)
                space.write_hidden_rows(chunk, pulls, self._grad_hidden)
            if needs_weight:
                used = max(1, space.rows_in_use(chunk))  # an unused row is all zeros
                _add_product(self._total, space.exps_of(used).T, space.rows[:used], index == 0)
        space.exps = None  # scoring does without, and an fp32 total is about to be copied
        for chunk in self._exponentiated(idle, first_is_done=False):
            space.write_scores(chunk, Scores(self.logps))

        grad_weight = grad_bias = None
        if needs_weight:
            if len(live):
                # The targets' part, usually the largest, escapes the rounding of the chunks' sum.
                space.add_target_rows(live, pulls, self._total)
            else:
                self._total.zero_()
            grad_weight = self._total.to(self.inputs.weight.dtype)
        if needs_bias and bias is not None:
            targets = self.inputs.token_ids.take(live)
            grad_bias = self._bias_total.index_put_((targets,), pulls.take(live), accumulate=True)
            grad_bias = grad_bias.to(bias.dtype)
        return slopes, (self._grad_hidden if needs_hidden else None, grad_weight, grad_bias)

    def evaluate(self, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        return self._space.evaluate(objective, self.logps)

    @cached_property
    def _listed(self) -> tuple[Tensor, Tensor]:
        return self._space.listed()

    @cached_property
    def _grad_hidden(self) -> Tensor:
        return self.inputs.hidden.new_zeros(self.inputs.hidden.shape)

    @cached_property
    def _total(self) -> Tensor:
        """The weight's gradient as it is summed."""
        dtype = torch.float32 if self.inputs.accumulate_fp32 else self.inputs.weight.dtype
        return torch.empty_like(self.inputs.weight, dtype=dtype)

    @cached_property
    def _bias_total(self) -> Tensor:
        return self.inputs.weight.new_zeros(len(self.inputs.weight), dtype=torch.float32)

    def _exponentiated(self, positions: Tensor, first_is_done: bool) -> Iterator[Tensor]:
        for index, chunk in enumerate(self._space.split(positions)):
            if index or not first_is_done:
                self._space.exponentiate(chunk)
            yield chunk


def recompute_gradients(inputs: Inputs, slopes: Slopes, needs: Sequence[bool]) -> Gradients:
    head = Head(inputs, slopes.values, keep=True, slopes=slopes)
    return head.differentiate(slopes.values, needs)[1]


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool) -> None:
    """total (+)= left @ right, without rounding the product first."""
    beta = 0 if overwrite else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        right = right.float()
        for part, block in zip(total.split(VOCAB_BLOCK), left.split(VOCAB_BLOCK), strict=True):
            part.addmm_(block.float(), right, beta=beta)
