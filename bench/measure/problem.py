"""One point of `rlsweep.measure`, in a worker."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bench.backends.torch.problem import TensorProblem
from bench.core.backend import Device
from bench.core.point import Point
from bench.core.workload import Work

# Up to these, a call can be short enough on a GPU for the host's launch to be a large part of it.
GRAPH_BYTES, GRAPH_FLOPS = 2**30, 2e11


@dataclass(frozen=True)
class Definition:
    inputs: Callable[..., Any]
    reference: Callable[..., Any]
    grid: Mapping[str, list[Any]]
    flops: Callable[..., float] | None
    bytes_moved: Callable[..., float] | None


class InPlace:
    """Marks a function that overwrites its inputs. If it returns None, the first is its output."""

    in_place = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *inputs: Tensor) -> Any:
        outputs = self._function(*inputs)
        return inputs[0] if outputs is None else outputs


class FunctionsProblem(TensorProblem):
    def __init__(self, point: Point, device: Device, definition: Definition) -> None:
        workload = point.workload
        values = {key: definition.grid[key][index] for key, index in workload.at.items()}
        super().__init__(
            point,
            device,
            lambda: named_inputs(definition.inputs(**values)),
            definition.reference,
            backward=workload.backward,
            in_place=workload.in_place,
            keep_dtypes=point.dtype is None,
        )
        size = self.input_bytes + self._output_bytes
        flops = float(definition.flops(**values)) if definition.flops else 0.0
        moved = float(definition.bytes_moved(**values)) if definition.bytes_moved else size
        self._work = Work(flops, moved, size, {})
        # Sizes decide, and no clock, so that every run of a point has the same timer.
        is_short = max(size, moved) <= GRAPH_BYTES and flops <= GRAPH_FLOPS
        self.replayed = device.kind == "gpu" and (
            is_short if workload.graph is None else workload.graph
        )

    def work(self) -> Work:
        return self._work


def named_inputs(inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, tuple | list):
        return {f"input{index}": value for index, value in enumerate(inputs)}
    return inputs if isinstance(inputs, Mapping) else {"input": inputs}
