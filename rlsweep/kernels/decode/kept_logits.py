"""The logits that `return_logits` asks for, copied to the CPU at each step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlsweep.kernels.decode.batch import upload
from rlsweep.kernels.decode.padding import read_integers
from rlsweep.kernels.decode.scheduler import Row


class KeptLogits:
    def __init__(self, wanted: Any, rows: int) -> None:
        if wanted is None or isinstance(wanted, bool | int | np.bool_):
            wanted = range(rows if wanted else 0)
        self._rows: list[int] = read_integers(wanted, "return_logits").ravel().tolist()
        if not all(0 <= row < rows for row in self._rows):
            raise ValueError(f"return_logits: rows must be from 0 to {rows - 1}")
        self._steps: dict[int, list[Tensor]] = {row: [] for row in self._rows}

    def add(self, logits: Tensor, running: Sequence[Row]) -> None:
        if not self._rows:
            return
        if slots := [slot for slot, row in enumerate(running) if row.index in self._steps]:
            chosen = logits[upload(slots, logits.device)].cpu()
            for slot, values in zip(slots, chosen, strict=True):
                self._steps[running[slot].index].append(values)

    def gather(self, lengths: Sequence[int]) -> Tensor | None:
        if not self._rows:
            return None
        like = self._steps[self._rows[0]][0]
        logits = like.new_zeros(len(self._rows), max(lengths), len(like))
        for place, row in zip(logits, self._rows, strict=True):
            torch.stack(self._steps[row][: lengths[row]], out=place[: lengths[row]])
        return logits
