"""The least work of generating and scoring."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bench.core.shape import Shape
from bench.core.workload import PhaseWork, Work

Counts = NDArray[np.float64]  # of tokens; their products would overflow integers


def decoding_work(
    shape: Shape,
    value_bytes: int,
    prompt_lengths: Sequence[int],
    lengths: Sequence[int],
    group_size: int,
    scored: bool,
) -> Work:
    """Both lists have an item for each row, and each `group_size` rows share a prompt.

    A shared prompt is computed, stored and read once, and a finished row costs nothing. A pass
    reads the fewest experts if all its tokens choose the same ones.
    """
    prompts = np.array(prompt_lengths[::group_size], float)  # [groups]
    steps = np.array(lengths, float).reshape(-1, group_size) - 1  # [groups, group_size]
    weight_bytes = (shape.active_parameters + shape.head_parameters) * value_bytes
    token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * value_bytes  # cached
    prompted, stepped, longest = int(prompts.sum()), int(steps.sum()), int(steps.max())
    prefill_flops = shape.forward_flops(prompted, len(prompts), _pairs(prompts))
    step_pairs = float(prompts @ steps.sum(1)) + _pairs(steps)
    decode_flops = shape.forward_flops(stepped, stepped, step_pairs)
    phases = {"prefill": PhaseWork(prefill_flops, weight_bytes + prompted * token_bytes)}
    if longest:
        tokens_read = float(prompts @ steps.max(1)) + _pairs(steps)
        step_bytes = longest * weight_bytes + tokens_read * token_bytes
        phases["decode"] = PhaseWork(decode_flops, step_bytes, longest)
    if scored:  # a trainer's pass gives every row its own copy of the prompt
        phases["score"] = PhaseWork(group_size * prefill_flops + decode_flops, weight_bytes)
    cache_bytes = _most_cached(prompts, steps) * token_bytes
    return Work(
        flops=sum(phase.flops for phase in phases.values()),
        bytes_moved=sum(phase.bytes_moved for phase in phases.values()),
        bytes_resident=shape.parameters * value_bytes + cache_bytes,
        counts={"tokens": sum(lengths)},
        phases=phases,
    )


def _pairs(lengths: Counts) -> float:
    """Of a query and a key, under a causal mask."""
    return float((lengths * (lengths + 1) / 2).sum())


def _most_cached(prompts: Counts, steps: Counts) -> float:
    """The tokens held at the fullest step, which is some row's last."""
    ends, order = np.sort(steps, axis=None), steps.max(1).argsort()
    prompts_from = prompts[order][::-1].cumsum()[::-1]  # of the groups that end no sooner
    held_prompts = prompts_from[steps.max(1)[order].searchsorted(ends)]
    return float((held_prompts + ends * np.arange(len(ends), 0, -1)).max())
