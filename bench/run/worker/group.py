"""The ranks that run a job together, as one of them sees the others."""

from collections.abc import Sequence
from typing import TypeVar

from bench.core.result import Status

T = TypeVar("T")


class RankGroup:
    """This base class is a group of one. All ranks must make the same calls, in the same order."""

    rank = 0
    is_dissolved = False  # the others are lost, so this rank may only settle rows and leave

    def gather(self, value: T) -> list[T]:
        """Returns each rank's value. Ranks stay in step by deciding on nothing else."""
        return [value]

    def report(self, status: Status, reason: str) -> tuple[Status, str]:
        """Reports a failure that the other ranks need not share. Returns what the row will say."""
        return status, reason

    def any_complaint(self, complaint: str | None) -> str | None:
        """Returns the first rank's complaint, after the names of all ranks that have one."""
        complaints = self.gather(complaint)
        ranks = [rank for rank, found in enumerate(complaints) if found]
        if not ranks or len(complaints) == 1:
            return complaint
        return f"{name_ranks(ranks, len(complaints))}: {complaints[ranks[0]]}"


ALONE = RankGroup()


def name_ranks(ranks: Sequence[int], world_size: int) -> str:
    if 1 < len(ranks) == world_size:
        return "all ranks"
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"
