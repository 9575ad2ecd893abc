"""A ready `Problem` for workloads whose implementations map tensors to tensors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.backends.torch import TORCH_DEVICES
from bench.backends.torch.common import DTYPES
from bench.backends.torch.compare import Snapshot, deviations, exact_fp32, named_errors
from bench.core.backend import Device
from bench.core.check import BY_ROW, ERROR_FLOORS, Deviation, error_bound
from bench.core.point import Point


class TensorProblem:
    """`make_inputs()` gives the arguments by name, and `plain` is what all must compute.

    `make_inputs` runs seeded, on the device; its floating tensors are cast to the point's dtype.
    `plain` runs in fp32 for the reference, and in that dtype for the bound. It returns a tensor
    or a dict of them. Each timed call gets a new draw, so all draws must be the same work.
    """

    _expected: dict[str, Tensor]
    _bounds: dict[str, float]

    def __init__(
        self,
        point: Point,
        device: Device,
        make_inputs: Callable[[], Mapping[str, Tensor]],
        plain: Callable[..., Any],
    ) -> None:
        self._make_inputs, self._plain = make_inputs, plain
        self._seed, self._dtype = point.seed or 0, point.dtype or "fp32"
        self._device = torch.device(TORCH_DEVICES[device.kind])
        self._inputs = self._draw(2 * self._seed)
        self._remember()
        self._tolerances: dict[str, float] = {}
        self._widest_bounds()

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._inputs.values())

    def setup_arguments(self) -> tuple[Tensor, ...]:
        return tuple(self._inputs.values())

    def prepare(self, implementation: Callable[..., Any]) -> Callable[[], Any]:
        return partial(implementation, *self._inputs.values())

    def check(self, outputs: Any) -> dict[str, Deviation]:
        found = _by_name(outputs)
        checked: dict[str, Deviation] = {}
        for name, expected in self._expected.items():
            checked |= deviations(name, found.get(name), expected, self._device, self._bounds)
        return checked

    def vary_inputs(self, variant: int) -> None:
        if variant:
            self._overwrite_inputs(hash((self._seed, variant)))
        else:
            self._snapshot.restore()

    def spot_check(self, outputs: Any) -> dict[str, Deviation]:
        """The whole check, through `check` in case a subclass has its own."""
        usual = self._expected, self._bounds
        try:
            self._make_reference(self._device)
            self._bounds = self._widest_bounds()
            return self.check(outputs)
        finally:
            self._expected, self._bounds = usual

    def restore_inputs(self) -> list[str]:
        return self._snapshot.restore()

    def change_inputs(self) -> None:
        self._overwrite_inputs(2 * self._seed + 1)
        self._remember()

    def yardsticks(self) -> dict[str, Callable[[], Any]]:
        return {}

    def _overwrite_inputs(self, seed: int) -> None:
        for name, tensor in self._draw(seed).items():
            self._inputs[name].data.copy_(tensor)

    def _draw(self, seed: int) -> dict[str, Tensor]:
        torch.manual_seed(seed)
        with self._device:
            return _cast(self._make_inputs(), DTYPES[self._dtype])

    def _remember(self) -> None:
        self._snapshot = Snapshot(self._inputs)
        self._make_reference(torch.device("cpu"))

    def _make_reference(self, place: torch.device) -> None:
        with exact_fp32():
            self._expected = self._solve(torch.float32, place)
            plain = self._solve(DTYPES[self._dtype], place)
        self._bounds = {
            key: error_bound(error, ERROR_FLOORS[self._dtype])
            for name, expected in self._expected.items()
            for key, error in named_errors(name, plain[name], expected, self._device).items()
        }

    def _widest_bounds(self) -> dict[str, float]:
        """Allows the largest absolute error that any draw so far has allowed.

        Among hundreds of draws, a small output is sometimes near zero, or plain code is lucky.
        """
        bounds = {}
        for name, expected in self._expected.items():
            size = torch.linalg.vector_norm(expected.float()).item()
            for key in (name, name + BY_ROW):
                self._tolerances[key] = max(self._tolerances.get(key, 0), self._bounds[key] * size)
                bounds[key] = self._tolerances[key] / size
        return bounds

    def _solve(self, dtype: torch.dtype, place: torch.device) -> dict[str, Tensor]:
        outputs = _by_name(self._plain(*_cast(self._inputs, dtype).values()))
        return {name: value.detach().to(place, copy=True) for name, value in outputs.items()}


def _cast(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
    }


def _by_name(outputs: Any) -> Mapping[str, Any]:
    return outputs if isinstance(outputs, Mapping) else {"output": outputs}
