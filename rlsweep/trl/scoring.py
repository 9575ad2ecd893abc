"""Computes the log-probs of TRL's padded rows, pack by pack."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from rlsweep.trl.packs import Pack, divide_packs, plan_packs, read_rows


class Scores(NamedTuple):
    """Each is `[rows, completion_width]`, with 0 for padding."""

    logps: Tensor
    entropies: Tensor | None

    def stacked(self) -> Tensor:
        """Both in one tensor, without their graph."""
        assert self.entropies is not None
        return torch.stack([self.logps, self.entropies]).detach()


class PackedRows:
    """A batch as packs. None has more tokens than `micro_batch_rows` of the padded rows have.

    Every rank must make one at the same time. All get as many packs, so that they run in step.
    """

    def __init__(
        self, accelerator: Accelerator, input_ids: Tensor, attention_mask: Tensor,
        completion_width: int, micro_batch_rows: int,
    ) -> None:  # fmt: skip
        self._accelerator, self._width = accelerator, completion_width
        self._rows = read_rows(input_ids, attention_mask, completion_width)
        packs = plan_packs(self._rows, micro_batch_rows * input_ids.shape[1])
        counts = accelerator.gather(torch.tensor([len(packs)], device=accelerator.device))
        self.packs = divide_packs(packs, int(counts.max()))  # the indices of each one's rows

    def score(self, model: Any, pack: Sequence[int], entropy: bool) -> Scores:
        """`model` is the wrapped one, if its gradients are to be synchronised."""
        rows = [self._rows[index] for index in pack]
        with self._accelerator.autocast():
            laid_out = Pack(rows, self._width, self._accelerator.device)
            return Scores(*model(pack=laid_out, entropy=entropy))

    def in_order(self, scores: Sequence[Scores]) -> Scores:
        """From each pack's scores to those of the batch."""
        logps, entropies = zip(*scores, strict=True)
        places = torch.tensor([*chain(*self.packs)], device=logps[0].device).argsort()
        has_entropies = entropies[0] is not None
        return Scores(
            torch.cat(logps)[places], torch.cat(entropies)[places] if has_entropies else None
        )
