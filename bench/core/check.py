"""How far an output may be from the fp32 reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

PLAIN_ERROR_MULTIPLE = 3
# One rounding in the 16-bit types. For fp32: above summation noise, and below TF32's 3e-4.
ERROR_FLOORS = {"bf16": 2**-8, "fp16": 2**-11, "fp32": 1e-4}
# An output of zeros errs by 1, and must fail however badly plain code does.
ERROR_CEILING = 0.5


@dataclass(slots=True, unsafe_hash=True)  # frozen, it would take a tenth of the time to load a file
class Deviation:
    """One output's relative error, or the `defect` that leaves it without one."""

    error: float | None
    bound: float
    defect: str | None = None

    @property
    def passes(self) -> bool:
        return self.error is not None and self.error <= self.bound


def error_bound(plain_error: float, floor: float) -> float:
    bound = max(PLAIN_ERROR_MULTIPLE * plain_error, floor)
    return bound if bound < ERROR_CEILING else ERROR_CEILING


def worst_of(checks: Sequence[Mapping[str, Deviation]]) -> dict[str, Deviation]:
    def severity(found: Deviation) -> tuple[bool, float]:
        return not found.passes, math.inf if found.error is None else found.error

    names = dict.fromkeys(name for check in checks for name in check)
    return {name: max((c[name] for c in checks if name in c), key=severity) for name in names}


def explain_failures(deviations: Mapping[str, Deviation]) -> str | None:
    failures = [
        f"{name} {found.defect or f'errs by {found.error:.2g} (bound {found.bound:.2g})'}"
        for name, found in deviations.items()
        if not found.passes
    ]
    return "; ".join(failures) or None
