"""The LM head, a chunk of tokens at a time: log-probs and, in the same pass, both gradients."""

from collections.abc import Iterator
from functools import cache, cached_property

import torch
from torch import Tensor

from rlsweep.kernels.grpo.objective import Objective
from rlsweep.kernels.grpo.torch_workspace import VOCAB_BLOCK, TorchWorkspace
from rlsweep.kernels.grpo.workspace import Inputs, Workspace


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

    def __init__(self, inputs: Inputs, mask: Tensor, movers: Tensor | None, keep: bool) -> None:
        """`keep` allows `differentiate`. Rows whose `movers` is zero are only scored."""
        self.inputs = inputs
        self._space = select_workspace(inputs.weight)(inputs, keep)
        self._space.start(mask, movers)

    @cached_property
    def logps(self) -> Tensor:
        return self.inputs.weight.new_zeros(self.inputs.token_ids.shape, dtype=torch.float32)

    def score(self) -> None:
        live, _ = self._space.listed()
        for chunk in self._exponentiated(live, first_is_done=True):
            self._space.write_logps(chunk, self.logps)

    def differentiate(
        self, source: Objective | Tensor, needs_hidden: bool, needs_weight: bool
    ) -> tuple[Tensor, tuple[Tensor | None, Tensor | None]]:
        """From an objective or from [B, S] slopes: the slopes, and the gradients asked for."""
        space = self._space
        slopes, pulls = torch.zeros_like(self.logps), torch.empty_like(self.logps)
        live, idle = space.listed()
        for index, chunk in enumerate(self._exponentiated(live, first_is_done=True)):
            space.weigh_rows(chunk, source, self.logps, slopes, pulls)
            if isinstance(source, Objective) and source.can_flatten_tokens:
                space.pack()
            if needs_hidden:
                space.mix(chunk)
                space.write_hidden_rows(chunk, pulls, self._grad_hidden)
            if needs_weight:
                used = max(1, space.rows_in_use(chunk))  # an unused row is all zeros
                _add_product(self._total, space.exps_of(used).T, space.rows[:used], index == 0)
        space.exps = None  # scoring does without, and an fp32 total is about to be copied
        for chunk in self._exponentiated(idle, first_is_done=False):
            space.write_logps(chunk, self.logps)

        grad_hidden = self._grad_hidden if needs_hidden else None
        if not needs_weight:
            return slopes, (grad_hidden, None)
        if len(live):
            # The targets' part, usually the largest, escapes the rounding of the sum over chunks.
            space.add_target_rows(live, pulls, self._total)
        else:
            self._total.zero_()
        return slopes, (grad_hidden, self._total.to(self.inputs.weight.dtype))

    def evaluate(self, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        return self._space.evaluate(objective, self.logps)

    @cached_property
    def _grad_hidden(self) -> Tensor:
        return self.inputs.hidden.new_zeros(self.inputs.hidden.shape)

    @cached_property
    def _total(self) -> Tensor:
        """The weight's gradient as it is summed."""
        dtype = torch.float32 if self.inputs.accumulate_fp32 else self.inputs.weight.dtype
        return torch.empty_like(self.inputs.weight, dtype=dtype)

    def _exponentiated(self, positions: Tensor, first_is_done: bool) -> Iterator[Tensor]:
        for index, chunk in enumerate(self._space.split(positions)):
            if index or not first_is_done:
                self._space.exponentiate(chunk)
            yield chunk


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
