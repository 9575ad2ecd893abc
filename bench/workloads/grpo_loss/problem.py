"""One point of the workload, as the harness drives it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.backends.torch.compare import Snapshot
from bench.core.check import Deviation
from bench.core.point import Point
from bench.workloads.grpo_loss.calls import GrpoCalls
from bench.workloads.grpo_loss.expected import Expected, random_signs
from bench.workloads.grpo_loss.inputs import make_batch, make_objective
from bench.workloads.grpo_loss.objective import Loss

# Not 1, as under gradient accumulation or loss scaling. A power of two adds no rounding, and one
# above 1 cannot make fp16 underflow.
PROBE_UPSTREAM = 2.0


class GrpoProblem(GrpoCalls):
    def __init__(self, point: Point, device: str) -> None:
        self._point, self._device = point, device
        batch, logps = make_batch(point, device)
        super().__init__(batch, make_objective(point))
        self._remember(logps)
        self._signs = torch.ones(point.model.hidden_size, device=device)

    def prepare_probe(self, implementation: Loss) -> Callable[[], dict[str, Any]]:
        call = partial(self._call, implementation, self._with_new_leaves(), PROBE_UPSTREAM)
        return lambda: call() | {"upstream": PROBE_UPSTREAM}

    def check(self, outputs: dict[str, Any]) -> dict[str, Deviation]:
        return self._expected.check(outputs, outputs.get("upstream", 1))

    def vary_inputs(self, variant: int) -> None:
        """Flips the signs of some hidden dimensions, which leaves every logit as it is."""
        shape = self._signs.shape
        signs = (random_signs(shape, variant) if variant else torch.ones(shape)).to(self._signs)
        flips, self._signs = (signs * self._signs).to(self.batch.weight), signs
        for tensor in (self.batch.hidden, self.batch.weight):
            tensor.data.mul_(flips)

    def spot_check(self, outputs: dict[str, Any]) -> dict[str, Deviation]:
        return self._expected.spot_check(outputs, self._signs)

    def restore_inputs(self) -> list[str]:
        return self._snapshot.restore()

    def change_inputs(self) -> None:
        del self._expected, self._snapshot
        changed, logps = make_batch(self._point, self._device, draw=1)
        for name, tensor in self.tensors.items():
            # Through `.data`, so that address and version give a cache nothing to notice.
            tensor.data.copy_(getattr(changed, name))
        del changed
        self._remember(logps)

    def yardsticks(self) -> dict[str, Callable[[], Any]]:
        tokens = int(self.batch.mask.sum())
        hidden, weight = self.batch.hidden.flatten(0, 1)[:tokens], self.batch.weight

        def three_gemms() -> tuple[Tensor, Tensor]:
            logits = hidden @ weight.T
            return logits @ weight, logits.T @ hidden

        return {"gemm": three_gemms}

    def _remember(self, logps: Tensor) -> None:
        assert self._point.dtype
        self._expected = Expected(self.batch, self.objective, logps, self._point.dtype)
        self._snapshot = Snapshot(self.tensors)
