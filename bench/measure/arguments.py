"""Validates the arguments of `rlsweep.measure`, and spells them as a workload and overrides."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from bench.backends.torch.common import DTYPES
from bench.core.errors import InputError, require_choice
from bench.measure.problem import InPlace, named_inputs
from bench.measure.workload import Functions
from bench.report.rows import COLUMNS
from bench.sweep.block import MAX_POINTS

SIZES = ("seq_len", "batch_size")  # A grid may fill these fixed columns.
TAKEN = {*COLUMNS, "seed", "find_max", "winner", "code"} - {*SIZES}


def entries_of(functions: object, in_place: bool | str | Collection[str]) -> dict[str, Any]:
    if not isinstance(functions, Mapping) or not functions:
        raise InputError('functions: has no entries; give a dict such as {"plain": plain}')
    for name, function in functions.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"functions: {name!r} is no name; use a text")
        if not callable(function):
            raise InputError(f"functions: {name} is a {type(function).__name__}, not a function")
    if isinstance(in_place, bool):
        in_place = functions if in_place else ()
    names = [in_place] if isinstance(in_place, str) else in_place
    for name in names:
        require_choice("in_place", name, functions)
    return {name: InPlace(f) if name in names else f for name, f in functions.items()}


def grid_of(grid: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    if not isinstance(grid or {}, Mapping):
        raise InputError('grid: must be a dict such as {"n": [1024, 4096]}')
    lists = {}
    for key, values in (grid or {}).items():
        if not (isinstance(key, str) and key.isidentifier() and key.isascii()):
            raise InputError(f"grid: {key!r} is not the name of an argument")
        if key in TAKEN:
            advice = "give dtype=[...] instead" if key == "dtype" else "choose another name"
            raise InputError(f"grid: {key} is one of rlsweep's own columns; {advice}")
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        found = list(islice(values, MAX_POINTS + 1)) if is_list else [values]
        lists[key] = [v.item() if getattr(v, "ndim", None) == 0 else v for v in found]
        if not 0 < len(found) <= MAX_POINTS:
            raise InputError(f"grid: {key} must have from 1 to {MAX_POINTS} values")
        if key in SIZES and not all(type(v) is int and v >= 0 for v in lists[key]):
            raise InputError(f"grid: {key} must be whole numbers")
    return lists


def require_takes_grid(name: str, function: object, grid: Mapping[str, list[Any]]) -> None:
    if not callable(function):
        raise InputError(
            f"{name}: is a {type(function).__name__}; give a function of the grid's keys"
        )
    try:
        inspect.signature(function).bind(**grid)
    except TypeError as error:
        raise InputError(f"{name}: must take the grid's keys {list(grid)}: {error}") from None


def require_tensors(inputs: Callable[..., Any], grid: Mapping[str, list[Any]]) -> None:
    """Looks at the first point's inputs, without their memory. A worker judges the rest."""
    found: Mapping[str, Any] = {}
    # Inputs that depend on their own values cannot be made on the meta device.
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.device("meta"):
        found = named_inputs(inputs(**{key: values[0] for key, values in grid.items()}))
    for name, value in found.items():
        if not isinstance(value, torch.Tensor):
            raise InputError(
                f"inputs: {name} is a {type(value).__name__}, not a tensor; "
                "bind other arguments to the functions with functools.partial"
            )


def dtype_names(dtype: Any) -> list[str]:
    names = {kind: name for name, kind in DTYPES.items()}
    given = dtype if isinstance(dtype, list | tuple) else [dtype] * (dtype is not None)
    return [names.get(kind, str(kind)) for kind in given]


def workload_config(
    name: str, baseline: str, grid: Mapping[str, list[Any]], dtypes: Sequence[str], **settings: Any
) -> dict[str, Any]:
    shown = {key: list(map(_label, values)) for key, values in grid.items()}
    for key, labels in shown.items():
        if len(set(map(repr, labels))) < len(labels):
            raise InputError(f"grid: {key} has values that read the same in a report")
    return {
        "seed": 0,
        "dtype": dtypes[0] if dtypes else None,
        "model": {"name": "", "hidden_size": 1, "vocab_size": 2},
        "workload": {
            "_target_": f"{Functions.__module__}.{Functions.__name__}",
            "name": name,
            "backend": "bench.backends.torch",
            "baseline": baseline,
            "axes": ["seed", "dtype"] if dtypes else ["seed"],
            "grid": shown,
            "at": dict.fromkeys(grid, 0),
            **settings,
        },
    }


def _label(value: object) -> object:
    is_plain = type(value) in (int, float, bool, str, type(None))
    return value if is_plain else getattr(value, "__name__", None) or repr(value)
