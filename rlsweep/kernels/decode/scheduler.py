"""Which rows run, and which pages they hold. It learns that a row has ended only afterwards."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rlsweep.kernels.decode.cache import Cache, count_pages


@dataclass(eq=False)
class Prompt:
    """All but the last token of a prompt. Each row feeds that one itself, in its first step."""

    length: int
    pages: list[int] = field(default_factory=list)
    readers: int = 0


@dataclass(eq=False)
class Row:
    index: int
    prompt: Prompt
    steps: int = 0  # launched so far; each stores one token in the row's own pages
    pages: list[int] = field(default_factory=list)


class Span(NamedTuple):
    """Positions of a row whose keys and values must be computed before it runs."""

    row: Row
    start: int
    stop: int


class Scheduler:
    """First come, first served, with the rows of a prompt side by side.

    When the pages run out, the last rows give theirs up and wait. They keep their tokens, and are
    prefilled again when there is room.
    """

    def __init__(self, prompts: Sequence[Prompt], max_steps: int, slots: int, cache: Cache) -> None:
        groups: dict[Prompt, list[Row]] = {}
        for index, prompt in enumerate(prompts):
            groups.setdefault(prompt, []).append(Row(index, prompt))
        self._waiting = deque(row for group in groups.values() for row in group)
        self._max_steps, self._slots, self._cache = max_steps, slots, cache
        self.running: list[Row] = []
        self.has_changed = False  # the running rows or their pages, since the last `advance`
        cache.reset(count_pages(max(prompt.length for prompt in groups)) + count_pages(max_steps))

    @property
    def has_rows(self) -> bool:
        return bool(self.running or self._waiting)

    def schedule(self, steps: int) -> list[Span]:
        """Gives each running row the pages for `steps` more, and returns what to prefill."""
        lacking = [self._lacks(row, steps) for row in self.running]
        while sum(lacking) > self._cache.room:
            lacking.pop()
            self._waiting.appendleft(self._free(self.running.pop()))
        for row, count in zip(self.running, lacking, strict=True):
            if count:
                self._extend(row, count)
        spans = []
        while self._waiting and self._has_room(self._waiting[0], steps):
            spans += self._admit(self._waiting.popleft(), steps)
        return [span for span in spans if span.start < span.stop]

    def advance(self, steps: int) -> None:
        self.has_changed = False
        for row in self.running:
            row.steps += steps

    def retire(self, has_ended: Sequence[int]) -> None:
        """`has_ended` may be some steps old, so it can name a row that now waits."""
        running = []
        for row in self.running:
            if has_ended[row.index] or row.steps >= self._max_steps:
                self._free(row)
            else:
                running.append(row)
        self.running = running
        self._waiting = deque(row for row in self._waiting if not has_ended[row.index])

    def _lacks(self, row: Row, steps: int) -> int:
        return count_pages(min(row.steps + steps, self._max_steps)) - len(row.pages)

    def _has_room(self, row: Row, steps: int) -> bool:
        """A spare page for each running row keeps the new one from being put out again at once."""
        for_prompt = 0 if row.prompt.readers else count_pages(row.prompt.length)
        needed = for_prompt + self._lacks(row, steps) + len(self.running)
        return len(self.running) < self._slots and needed <= self._cache.room

    def _admit(self, row: Row, steps: int) -> list[Span]:
        prompt, spans = row.prompt, []
        if not prompt.readers:
            prompt.pages = self._cache.take(count_pages(prompt.length))
            spans.append(Span(row, 0, prompt.length))
        prompt.readers += 1
        self._extend(row, self._lacks(row, steps))
        self.running.append(row)
        return [*spans, Span(row, prompt.length, prompt.length + row.steps)]

    def _extend(self, row: Row, count: int) -> None:
        row.pages += self._cache.take(count)
        self.has_changed = True

    def _free(self, row: Row) -> Row:
        self._cache.give_back(row.pages)
        row.pages = []
        row.prompt.readers -= 1
        if not row.prompt.readers:
            self._cache.give_back(row.prompt.pages)
        self.has_changed = True
        return row
