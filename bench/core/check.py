"""How far an output may be from the fp32 reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

PLAIN_ERROR_MULTIPLE = 3
# One rounding in the 16-bit types. For fp32: above summation noise, and below TF32's 3e-4.
ERROR_FLOORS = {"bf16": 2**-8, "fp16": 2**-11, "fp32": 1e-4}
# An output of zeros errs by 1, and must fail however badly plain code does.
ERROR_CEILING = 0.5
BY_ROW = "_row"  # after an output's name: its worst row
NOT_FINITE = "has NaN or infinity"


@dataclass(slots=True, unsafe_hash=True)  # frozen, it would take a tenth of the time to load a file
class Deviation:
    """One output's relative error, where it can have one, and what is known to be wrong."""

    error: float | None
    bound: float
    defect: str | None = None

    @property
    def passes(self) -> bool:
        return self.error is not None and self.error <= self.bound


def judged(error: float, bound: float) -> Deviation:
    return (
        Deviation(float(error), bound)
        if math.isfinite(error)
        else Deviation(None, bound, NOT_FINITE)
    )


def error_bound(plain_error: float, floor: float) -> float:
    bound = max(PLAIN_ERROR_MULTIPLE * plain_error, floor)
    return bound if bound < ERROR_CEILING else ERROR_CEILING


def worst_of(checks: Sequence[Mapping[str, Deviation]]) -> dict[str, Deviation]:
    def severity(found: Deviation) -> tuple[bool, float]:
        return not found.passes, math.inf if found.error is None else found.error

    names = dict.fromkeys(name for check in checks for name in check)
    return {name: max((c[name] for c in checks if name in c), key=severity) for name in names}


def explain_failures(deviations: Mapping[str, Deviation]) -> str | None:
    failing = {name: found for name, found in deviations.items() if not found.passes}
    implied = {name + BY_ROW for name in failing}
    return "; ".join(f"{n} {_in_words(failing[n])}" for n in failing if n not in implied) or None


def _in_words(found: Deviation) -> str:
    error = "" if found.error is None else f"errs by {found.error:.2g} (bound {found.bound:.2g})"
    return " and ".join(filter(None, (error, found.defect)))
