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
from bench.core.errors import InputError
from bench.core.point import Point

Tensors = dict[str, Tensor]


class TensorProblem:
    """`make_inputs()` gives the arguments by name, and `plain` is what all must compute.

    `make_inputs` runs seeded, on the device. Its floating tensors are cast to the point's dtype,
    unless `keep_dtypes`. Each timed call gets a new draw, so all draws must be the same work.
    `plain` runs in fp32 for the reference, and in the inputs' types for the bound. It returns a
    tensor, or a tuple or dict of them.

    With `backward`, a call also computes the gradients of all floating inputs, under a random
    upstream gradient. With `in_place`, a function whose attribute `in_place` is true gets copies
    of the inputs, which it may overwrite.
    """

    _expected: Tensors
    _bounds: dict[str, float]

    def __init__(
        self,
        point: Point,
        device: Device,
        make_inputs: Callable[[], Mapping[str, Tensor]],
        plain: Callable[..., Any],
        *,
        backward: bool = False,
        in_place: bool = False,
        keep_dtypes: bool = False,
    ) -> None:
        self._make_inputs, self._plain, self._backward = make_inputs, plain, backward
        self._seed = point.seed or 0
        self._dtype = None if keep_dtypes else DTYPES[point.dtype or "fp32"]
        self._device = torch.device(TORCH_DEVICES[device.kind])
        self._inputs = self._draw(2 * self._seed)
        self._copies = {name: t.clone() for name, t in self._inputs.items()} if in_place else {}
        self._upstream: Tensors = {}
        if backward:
            outputs = _require_tensors(_by_name(plain(*self._copy(self._inputs).values())))
            floating = {name: t for name, t in outputs.items() if t.is_floating_point()}
            self._upstream = {name: torch.randn_like(t) for name, t in floating.items()}
        self._remember()
        self._tolerances: dict[str, float] = {}
        self._widest_bounds()

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._inputs.values(), *self._upstream.values()))

    def setup_arguments(self) -> tuple[Tensor, ...]:
        return tuple(self._inputs.values())

    def prepare(self, implementation: Callable[..., Any]) -> Callable[[], Any]:
        inputs = self._inputs
        if self._copies and getattr(implementation, "in_place", False):
            inputs = {name: copy.copy_(inputs[name]) for name, copy in self._copies.items()}
        return self._call_of(implementation, inputs)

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
        """Makes the whole check, through `check` in case a subclass has its own."""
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

    def _call_of(self, function: Callable[..., Any], inputs: Tensors) -> Callable[[], Any]:
        if not self._backward:
            return partial(function, *inputs.values())
        leaves = {n: t.detach().requires_grad_(t.is_floating_point()) for n, t in inputs.items()}
        return partial(_with_gradients, function, leaves, self._upstream)

    def _overwrite_inputs(self, seed: int) -> None:
        for name, tensor in self._draw(seed).items():
            self._inputs[name].data.copy_(tensor)
        for gradient in self._upstream.values():
            gradient.normal_()

    def _draw(self, seed: int) -> Tensors:
        torch.manual_seed(seed)
        with self._device:
            inputs = _require_tensors(self._make_inputs(), "the input")
        return _cast(inputs, self._dtype)

    def _remember(self) -> None:
        upstream = {f"the gradient of {name}": t for name, t in self._upstream.items()}
        self._snapshot = Snapshot(self._inputs | upstream)
        self._make_reference(torch.device("cpu"))

    def _make_reference(self, place: torch.device) -> None:
        with exact_fp32():
            self._expected = self._solve(torch.float32, place)
            plain = self._solve(None, place)
        self._output_bytes = sum(tensor.nbytes for tensor in plain.values())
        used = {self._dtype, *(tensor.dtype for tensor in self._inputs.values())}
        floors = [ERROR_FLOORS[name] for name, dtype in DTYPES.items() if dtype in used]
        self._bounds = {
            key: error_bound(error, max(floors, default=ERROR_FLOORS["fp32"]))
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

    def _solve(self, dtype: torch.dtype | None, place: torch.device) -> Tensors:
        inputs = self._copy(_cast(self._inputs, dtype))
        outputs = _require_tensors(_by_name(self._call_of(self._plain, inputs)()))
        if self._backward and not any(f"grad_{name}" in outputs for name in inputs):
            raise InputError("backward=True: no output of the reference has a gradient")
        return {name: value.detach().to(place, copy=True) for name, value in outputs.items()}

    def _copy(self, inputs: Tensors) -> Tensors:
        return {name: t.clone() for name, t in inputs.items()} if self._copies else inputs


def _with_gradients(
    function: Callable[..., Any], leaves: Tensors, upstream: Tensors
) -> dict[str, Any]:
    """An output that cannot take its upstream gradient gives none, and the check says so."""
    outputs = dict(_by_name(function(*leaves.values())))
    ends = {
        name: end
        for name, gradient in upstream.items()
        if isinstance(end := outputs.get(name), Tensor)
        and end.requires_grad
        and end.shape == gradient.shape
    }
    starts = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    if ends and starts:
        given = [upstream[name].to(end.dtype) for name, end in ends.items()]
        found = torch.autograd.grad([*ends.values()], [*starts.values()], given, allow_unused=True)
        outputs |= {f"grad_{n}": g for n, g in zip(starts, found, strict=True) if g is not None}
    return outputs


def _cast(tensors: Mapping[str, Tensor], dtype: torch.dtype | None) -> Tensors:
    return {
        name: tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
    }


def _by_name(outputs: Any) -> Mapping[str, Any]:
    if isinstance(outputs, tuple | list):
        return {f"output{index}": output for index, output in enumerate(outputs)}
    return outputs if isinstance(outputs, Mapping) else {"output": outputs}


def _require_tensors(values: Mapping[str, Any], what: str = "the reference's") -> Tensors:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise InputError(f"{what} {name} is a {type(value).__name__}, not a tensor")
    return dict(values)
