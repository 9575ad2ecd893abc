"""Checks and times functions from a script, a notebook or a test. See docs/measure.md."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from rlsweep.harness import importing_harness
from rlsweep.report import Report, raising_value_errors

Function = Callable[..., Any]


def measure(
    functions: Mapping[str, Function],
    inputs: Function,
    grid: Mapping[str, Iterable[Any]] | None = None,
    *,
    backward: bool = False,
    dtype: Any = None,
    reference: str | Function | None = None,
    baseline: str | None = None,
    in_place: bool | str | Collection[str] = (),
    flops: Callable[..., float] | None = None,
    bytes_moved: Callable[..., float] | None = None,
    graph: bool | None = None,
    name: str = "functions",
    overrides: Sequence[str] = (),
) -> Report:
    """Checks each function against the reference, and times those that pass in turns.

    `inputs`, `flops` and `bytes_moved` get one value for each key of `grid`. `inputs` returns the
    tensors that each function is called with, in order. The first function is the reference and
    the baseline, unless those are given. `overrides` are a launch's, such as "measure=quick".

    Raises ValueError for bad arguments. A function that is wrong or crashes is a row of the report.
    """
    caller = sys._getframe(1).f_globals.get("__name__", "")
    with importing_harness(), raising_value_errors():
        from bench.core.errors import InputError, require_choice
        from bench.measure import arguments
        from bench.measure.bundle import WORKLOAD, write_bundle
        from bench.measure.launcher import launch_bundle
        from bench.measure.pickling import sending_by_value
        from bench.measure.problem import Definition
        from bench.report.rows import build_report
        from bench.run.output.store import require_writable
        from bench.sweep.overrides import parse_override

        entries, lists = arguments.entries_of(functions, in_place), arguments.grid_of(grid)
        first = next(iter(entries))
        reference, baseline = first if reference is None else reference, baseline or first
        require_choice("baseline", baseline, entries)
        if isinstance(reference, str):
            require_choice("reference", reference, entries)
            reference = entries[reference]
        for key, function in {"inputs": inputs, "flops": flops, "bytes_moved": bytes_moved}.items():
            if function is not None or key == "inputs":
                arguments.require_takes_grid(key, function, lists)
        arguments.require_tensors(inputs, lists)
        if isinstance(overrides, str):
            raise InputError(f"overrides: must be a list, such as [{overrides!r}]")

        dtypes = arguments.dtype_names(dtype)
        settings = {"backward": backward, "in_place": bool(in_place), "graph": graph}
        config = arguments.workload_config(name, baseline, lists, dtypes, **settings)
        given = {first.key: first.value_as_text for first, *_ in map(parse_override, overrides)}
        parent = require_writable(given.get("output_dir", "outputs")) / "functions"
        with sending_by_value(caller):
            definition = Definition(inputs, reference, lists, flops, bytes_moved)
            folder = write_bundle(parent, entries, definition, config)
        sweep = [f"workload.at.{key}=range({len(values)})" for key, values in lists.items()]
        sweep += [f"dtype={','.join(dtypes)}"] * bool(dtypes)
        results = launch_bundle(folder, [f"workload={WORKLOAD}", *sweep, *overrides])
        return Report(build_report(results))
