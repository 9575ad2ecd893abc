"""The ranks' outcomes as one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bench.core.check import worst_of
from bench.core.result import Outcome

LARGEST = ("setup_ms", "first_call_ms", "compile_ms", "peak_memory_bytes", "extra_memory_bytes")


def merge_outcomes(outcomes: Sequence[Outcome]) -> Outcome:
    """The worst of each figure. They already agree on the status and the samples."""
    largest: dict[str, Any] = {
        name: max((v for o in outcomes if (v := getattr(o, name)) is not None), default=None)
        for name in LARGEST
    }
    peaks = [o.peak_memory_bytes for o in outcomes if o.peak_memory_bytes is not None]
    held = sorted(item for outcome in outcomes for item in outcome.held_memory_bytes.items())
    return replace(
        outcomes[0],
        **largest,
        check=worst_of([outcome.check for outcome in outcomes]),
        recheck=worst_of([outcome.recheck for outcome in outcomes]),
        flags=sorted({flag for outcome in outcomes for flag in outcome.flags}),
        held_memory_bytes=outcomes[0].held_memory_bytes | dict(held),
        rank_peak_memory_bytes=peaks if len(peaks) == len(outcomes) > 1 else [],
    )
