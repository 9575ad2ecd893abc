"""The calls with their check, and what else is reported of them."""

from itertools import count

import torch
from torch import Tensor

from bench.backends.torch.compare import Snapshot
from bench.core.check import ERROR_FLOORS, Deviation
from bench.core.hub import load_tokenizer
from bench.core.point import Point
from bench.workloads.decoding.calls import DecodingCalls, Outputs
from bench.workloads.decoding.check import check_outputs, spot_check_outputs
from bench.workloads.decoding.reference import Reference
from bench.workloads.decoding.source import weights_source


class DecodingProblem(DecodingCalls):
    def __init__(self, point: Point, device: str) -> None:
        assert point.dtype
        super().__init__(point, device)
        self._source = weights_source(point.model)
        floor = ERROR_FLOORS[point.dtype]
        self._reference = Reference(self.model, self.request, self.vocab_size, floor)
        self._checksum = self._sum_weights()
        self._checked_prompts = self.prompts.to("cpu", copy=True)
        self._remember_prompts()
        self._spot_checks = count()

    def check(self, outputs: Outputs) -> dict[str, Deviation]:
        with torch.no_grad():
            return check_outputs(outputs, self, self._reference)

    def restore_inputs(self) -> list[str]:
        changed = self._snapshot.restore()
        if not torch.equal(self._sum_weights(), self._checksum):
            self.model.load_state_dict(self._new_model().state_dict())
            changed.append("weights")
        return changed

    def change_inputs(self) -> None:
        self._checked_prompts += 1
        self.vary_inputs(0)

    def vary_inputs(self, variant: int) -> None:
        """Every column of ids moves by an amount of its own, so equal prompts stay equal."""
        self._snapshot.restore()
        prompts = self._checked_prompts
        if variant:
            source = torch.Generator().manual_seed(variant)
            prompts = prompts + torch.randint(self.vocab_size, prompts.shape[1:], generator=source)
        self.prompts.data.copy_(prompts.to(self.prompts) % self.vocab_size * self.mask)
        self._remember_prompts()

    def spot_check(self, outputs: Outputs) -> dict[str, Deviation]:
        if changed := self._snapshot.restore():
            return {name: Deviation(None, 0.0, "was overwritten") for name in changed}
        with torch.no_grad():
            return spot_check_outputs(outputs, self, self._reference, next(self._spot_checks))

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        found = {"model_loaded_gib": self.weight_bytes / 2**30}
        if outputs.pool_bytes is not None:
            found["reserved_pool_gib"] = outputs.pool_bytes / 2**30
        if outputs.scores is None:
            return found
        scored = self.completion_mask(outputs.tokens.to(self.prompts))
        gaps = (outputs.logprobs.to(outputs.scores) - outputs.scores)[scored].abs()
        return found | {
            "scored_tokens": len(gaps),
            "logprob_gap": gaps.mean().item(),
            "logprob_gap_max": gaps.max().item(),
        }

    def texts(self, outputs: Outputs) -> list[str]:
        if self._source is None:
            return []
        rows = zip(outputs.tokens, self.completion_mask(outputs.tokens), strict=True)
        tokenizer = load_tokenizer(self._source)
        return [
            tokenizer.decode(row[kept].tolist(), skip_special_tokens=True) for row, kept in rows
        ]

    def _remember_prompts(self) -> None:
        self._snapshot = Snapshot({"prompts": self.prompts, "mask": self.mask})

    def _sum_weights(self) -> Tensor:
        """Of each tensor's bits. Comparing with a copy on the host would take seconds."""
        words = (p.detach().flatten().view(torch.int16) for p in self.model.parameters())
        return torch.stack([bits.sum(dtype=torch.int16) for bits in words]).cpu()
