"""The chunk's steps in plain PyTorch, for any device and type."""

import torch
from torch import Tensor

from rlsweep.kernels.grpo.objective import Objective
from rlsweep.kernels.grpo.workspace import Workspace

VOCAB_BLOCK = 4096


class TorchWorkspace(Workspace):
    def start(self, mask: Tensor, movers: Tensor | None) -> None:
        self._counted = mask.bool()
        self._live = self._counted if movers is None else self._counted & movers.bool()[:, None]

    def listed(self) -> tuple[Tensor, Tensor]:
        live, idle = (m.flatten().nonzero()[:, 0] for m in (self._live, self._counted ^ self._live))
        if len(live):
            self.exponentiate(self.split(live)[0])
        return live, idle

    def exponentiate(self, positions: Tensor) -> None:
        rows = self.rows[: len(positions)].copy_(self._rows_at(positions)).float()
        self._origins = torch.arange(len(rows), device=rows.device)  # of the rows in use
        self._targets = self.token_ids.take(positions).long()
        target_rows = self.weight.index_select(0, self._targets).float()
        target_logits = self.scale * torch.linalg.vecdot(rows, target_rows)
        self._sums, peaks = self._sweep(rows, target_logits)
        self._raised = torch.where(peaks > self.headroom, peaks, 0.0)
        if self._raised.any():
            self._sums, _ = self._sweep(rows, target_logits + self._raised)

    def write_logps(self, positions: Tensor, logps: Tensor) -> None:
        # Summing without the target keeps 1 - p exact for confident tokens.
        logps.put_(positions, -torch.nn.functional.softplus(self._sums.log() + self._raised))

    def weigh_rows(
        self,
        positions: Tensor,
        source: Objective | Tensor,
        logps: Tensor,
        slopes: Tensor,
        pulls: Tensor,
    ) -> None:
        self.write_logps(positions, logps)
        logp = logps.take(positions)
        if isinstance(source, Tensor):
            slope = source.take(positions)
        else:
            slope = source.derivative_at(logp, positions)
        slopes.put_(positions, slope)
        pulls.put_(positions, -self.scale * slope * logp.expm1())
        self._spread = -self.scale * slope / (self._sums + (-self._raised).exp())
        self.rows[: len(positions)].mul_(self._spread[:, None])

    def pack(self) -> None:
        flat = self._spread == 0
        kept = len(flat) - int(flat.sum())
        holes, sources = flat[:kept].nonzero()[:, 0], kept + (~flat[kept:]).nonzero()[:, 0]
        for matrix in (self.rows, self.exps_of(len(flat))):
            for hole, source in zip(holes.tolist(), sources.tolist(), strict=True):
                matrix[hole] = matrix[source]  # in turn, to need no copy
        self._origins = self._origins[:kept].index_put((holes,), sources)

    def rows_in_use(self, positions: Tensor) -> int:
        return len(self._origins)

    def mix(self, positions: Tensor) -> None:
        self._mixed = self.exps_of(len(self._origins)) @ self.weight

    def write_hidden_rows(self, positions: Tensor, pulls: Tensor, grad_hidden: Tensor) -> None:
        positions = positions[self._origins]
        rows = self._spread[self._origins, None] * self._mixed
        rows += pulls.take(positions)[:, None] * self.weight[self._targets[self._origins]]
        grad_hidden.flatten(0, 1).index_copy_(0, positions, rows.to(grad_hidden.dtype))

    def add_target_rows(self, positions: Tensor, pulls: Tensor, grad_weight: Tensor) -> None:
        targets, order = self.token_ids.take(positions).long().sort(stable=True)
        for block_targets, block in zip(
            targets.split(VOCAB_BLOCK), positions[order].split(VOCAB_BLOCK), strict=True
        ):
            distinct, slots = block_targets.unique_consecutive(return_inverse=True)
            pulled = pulls.take(block)[:, None] * self._rows_at(block)
            totals = grad_weight[distinct].float().index_add_(0, slots, pulled)
            grad_weight[distinct] = totals.to(grad_weight.dtype)

    @staticmethod
    def scale_in_place(tensor: Tensor, factor: Tensor) -> None:
        if factor.item() != 1:
            tensor.mul_(factor.item())

    def _sweep(self, rows: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """Fills `exps` from fp32 logits; returns its rows' sums and largest exponents."""
        sums, peaks = torch.zeros_like(shift), torch.zeros_like(shift)
        for start in range(0, self.vocab_size, VOCAB_BLOCK):
            block = self.weight[start : start + VOCAB_BLOCK].float()
            columns = torch.arange(start, start + len(block), device=rows.device)
            exponents = torch.addmm(shift[:, None], rows, block.T, beta=-1, alpha=self.scale)
            exponents.masked_fill_(columns == self._targets[:, None], -torch.inf)
            peaks = torch.maximum(peaks, exponents.amax(1))
            sums += exponents.exp_().sum(1)
            if self.exps is not None:
                self.exps[: len(rows), start : start + len(block)] = exponents
        return sums, peaks

    def _rows_at(self, positions: Tensor) -> Tensor:
        # Flattening first would copy all of a sliced `hidden`.
        seq_len = self.hidden.shape[1]
        return self.hidden[positions // seq_len, positions % seq_len]
