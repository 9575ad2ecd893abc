"""One call's prompts and rewards."""

import random
from dataclasses import dataclass

from bench.workloads.grpo_step.interface import Step

# Beside a group whose rewards are this large, the other groups and the KL term vanish in fp32.
DOMINANCE = 2.0**30


@dataclass(frozen=True)
class Batch:
    draw: int  # its seed, and that of the policy's drift
    prompts: list[list[int]]  # one for each group
    rewards: list[float]  # one for each row
    groups: range  # those that make the gradient


def draw_batch(step: Step, vocab_size: int, draw: int, dominant: int | None = None) -> Batch:
    """With a `dominant` group, the step is the same work, and that group alone checks it."""
    source, size, groups = random.Random(draw), step.group_size, range(step.num_prompts)
    prompts = [source.choices(range(vocab_size), k=step.prompt_len) for _ in groups]
    # Squares are spread widely, and seldom equal their mean, so few advantages are near zero.
    rewards = [
        (rank / (size - 1)) ** 2 * (DOMINANCE if group == dominant else 1)
        for group in groups
        for rank in source.sample(range(size), size)
    ]
    return Batch(draw, prompts, rewards, groups if dominant is None else groups[dominant:][:1])
