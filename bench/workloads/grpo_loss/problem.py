"""One point of the workload, as the harness drives it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from bench.backends.torch.compare import Snapshot
from bench.core.check import Deviation
from bench.core.point import Point
from bench.workloads.grpo_loss.calls import GrpoCalls
from bench.workloads.grpo_loss.expected import Expected
from bench.workloads.grpo_loss.inputs import make_batch, make_objective


class GrpoProblem(GrpoCalls):
    def __init__(self, point: Point, device: str) -> None:
        self._point, self._device = point, device
        batch, logps = make_batch(point, device)
        super().__init__(batch, make_objective(point))
        self._remember(logps)

    def check(self, outputs: dict[str, Any]) -> dict[str, Deviation]:
        return self._expected.check(outputs)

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
