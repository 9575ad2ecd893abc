"""The chunk's steps in plain PyTorch, for any device and type."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rlsweep.kernels.grpo.objective import Objective
from rlsweep.kernels.grpo.workspace import Scores, Workspace

VOCAB_BLOCK = 4096


class TorchWorkspace(Workspace):
    def start(self, mask: Tensor, movers: Tensor | None) -> None:
        self._live = self._counted = mask.bool()
        if movers is not None:
            self._live = self._counted & (movers[:, None] if movers.ndim == 1 else movers).bool()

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
        products = torch.linalg.vecdot(rows, target_rows)
        if self.bias is not None:
            products += self.bias[self._targets]
        target_logits, self._target_bend = self._logits_of(products)
        if self.exps is None:
            self._score(rows, target_logits)
        elif self.lifts is not None:
            self._raised = self.lifts.take(positions)
            self._sums, _ = self._sweep(rows, target_logits + self._raised, positions)
        else:
            self._sums, peaks = self._sweep(rows, target_logits, positions)
            self._raised = torch.where(peaks > self.headroom, peaks, 0.0)
            if self._raised.any():
                self._sums, _ = self._sweep(rows, target_logits + self._raised, positions)

    def write_scores(self, positions: Tensor, scores: Scores) -> None:
        logp, lift = self._logps(), self._raised
        scores.logps.put_(positions, logp)
        if scores.lifts is not None:
            scores.lifts.put_(positions, lift)
        if scores.entropy is not None:
            own = (-lift).exp()
            mean_exponent = (self._moments - lift * own) / (self._sums + own)
            scores.entropy.put_(positions, -logp - lift - mean_exponent)

    def weigh_rows(
        self,
        positions: Tensor,
        source: Objective | Tensor,
        logps: Tensor,
        slopes: Tensor,
        pulls: Tensor,
    ) -> None:
        logp = self._logps()
        logps.put_(positions, logp)
        if isinstance(source, Tensor):
            slope = source.take(positions)
        else:
            slope = source.derivative_at(logp, positions)
        slopes.put_(positions, slope)
        miss = -logp.expm1() if self.blend is None else self.blend[2].take(positions)
        pull = self.scale * slope * miss
        pulls.put_(positions, pull if self._target_bend is None else pull * self._target_bend)
        self._spread = -self.scale * slope / (self._sums + (-self._raised).exp())
        self.rows[: len(positions)].mul_(self._spread[:, None])

    def spread_of(self, positions: Tensor) -> Tensor:
        return self._spread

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

    def _logps(self) -> Tensor:
        # Summing without the target keeps 1 - p exact for confident tokens.
        return -torch.nn.functional.softplus(self._sums.log() + self._raised)

    def _score(self, rows: Tensor, target_logits: Tensor) -> None:
        """An online softmax. The moments are the sums of exps times their exponents."""
        lifts, sums, moments = rows.new_zeros(3, len(rows))
        for _, exponents, _ in self._blocks(rows, target_logits):
            drop = (lifts - exponents.amax(1)).clamp_(max=0)
            lifts = lifts - drop
            exps = exponents.sub_(lifts[:, None]).exp_()
            if self.with_entropy:
                moments = (moments + sums * drop) * drop.exp() + exps.xlogy(exps).sum(1)
            sums = sums * drop.exp() + exps.sum(1)
        self._raised, self._sums, self._moments = lifts, sums, moments

    def _sweep(self, rows: Tensor, shift: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Fills `exps` and the moments; returns its rows' sums and largest exponents."""
        sums, peaks = torch.zeros_like(shift), torch.zeros_like(shift)
        self._moments = torch.zeros_like(shift)
        for columns, exponents, bend in self._blocks(rows, shift):
            peaks = torch.maximum(peaks, exponents.amax(1))
            exps = exponents.exp_()
            sums += exps.sum(1)
            if self.with_entropy:
                self._moments += exps.xlogy(exps).sum(1)
            if self.blend is not None:
                constant, linear, _ = self.blend.flatten(1)[:, positions, None]
                exps = constant * exps + linear * exps.xlogy(exps)
            self.exps_of(len(rows))[:, columns] = exps if bend is None else exps * bend
        return sums, peaks

    def _blocks(self, rows: Tensor, shift: Tensor) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Blocks of the vocabulary: their fp32 exponents, and the cap's derivative there."""
        for start in range(0, self.vocab_size, VOCAB_BLOCK):
            columns = slice(start, min(start + VOCAB_BLOCK, self.vocab_size))
            products = rows @ self.weight[columns].float().T
            if self.bias is not None:
                products += self.bias[columns]
            logits, bend = self._logits_of(products)
            ids = torch.arange(start, columns.stop, device=rows.device)
            logits.masked_fill_(ids == self._targets[:, None], -torch.inf)
            yield columns, logits.sub_(shift[:, None]), bend

    def _logits_of(self, products: Tensor) -> tuple[Tensor, Tensor | None]:
        """Overwrites the products. Also returns the cap's derivative."""
        if self.cap is None:
            return products.mul_(self.scale), None
        bend = 1 - products.div_(self.cap).tanh_().square()
        return products.mul_(self.scale * self.cap), bend

    def _rows_at(self, positions: Tensor) -> Tensor:
        # Flattening first would copy all of a sliced `hidden`.
        seq_len = self.hidden.shape[1]
        return self.hidden[positions // seq_len, positions % seq_len]
