"""The size of a generation engine's cache, which has to leave room for training."""

from typing import Any

import torch

from bench.workloads.decoding.implementations.engine import block_bytes, weight_bytes
from bench.workloads.grpo_step.interface import OPTIMIZER_STATES, Step

POOL_SHARE = 1 / 3  # of the memory that the weights, the gradients and the optimizer leave


def pool_blocks(
    model: Any, step: Step, block_tokens: int, pool_gib: float | None, copies: int
) -> int:
    """Enough for every row at its limit, if there is room. The engine has `copies` of the model."""
    size = block_bytes(model, block_tokens)
    if pool_gib is not None:
        return max(1, int(pool_gib * 2**30 / size))
    # A group shares its prompt's full blocks. An engine keeps a few blocks for itself.
    shared, rest = divmod(step.prompt_len, block_tokens)
    own = (rest + step.new_tokens) // block_tokens + 2
    wanted = step.num_prompts * shared + (step.rows + 1) * own
    memory_bytes = step.memory_limit_bytes
    if model.device.type == "cuda":
        memory_bytes = memory_bytes or torch.cuda.get_device_properties(model.device).total_memory
    if memory_bytes is None:
        return wanted
    if not step.lora_rank:
        copies += 1 + OPTIMIZER_STATES[step.optimizer] + bool(step.beta)
    room = memory_bytes - (1 + copies) * weight_bytes(model)
    return min(wanted, max(shared + 2 * own, int(POOL_SHARE * room / size)))
