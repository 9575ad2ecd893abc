"""Stands in for generation in Tunix's learner: it answers each prompt with a drawn sequence."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutOutput

from bench.workloads.sequence_packing.sequences import PAD_ID
from rlsweep import TrainSequence


class NumberTokenizer:
    """Tokenizer and chat parser. A prompt's text is its group's number, and is never encoded."""

    def parse(self, messages: Sequence[dict[str, Any]], **options: Any) -> list[str]:
        return [str(np.asarray(messages[-1]["content"]).item())]

    def encode(self, text: object, **options: Any) -> list[int]:
        return []

    def decode(self, ids: Sequence[int], **options: Any) -> str:
        return ""

    def pad_id(self) -> int:
        return PAD_ID

    bos_id = eos_id = pad_id


class Replay(BaseRollout):  # type: ignore[misc]
    def __init__(self, rollout_actor: Any, **options: Any) -> None:
        self._model = rollout_actor
        self._sequences: Sequence[TrainSequence] = ()
        self._unserved: list[Iterator[int]] = []

    def load(self, sequences: Sequence[TrainSequence], generations: int) -> list[str]:
        """Returns the prompts."""
        self._sequences, starts = sequences, range(0, len(sequences), generations)
        self._unserved = [iter(range(start, start + generations)) for start in starts]
        return [str(group) for group in range(len(starts))]

    def generate(self, prompts: list[str], rollout_config: Any, **options: Any) -> Any:
        index = next(self._unserved[int(prompts[0])])
        sequence = self._sequences[index]
        prompt = np.asarray(sequence.prompt)[None]
        return RolloutOutput([str(index)], None, [sequence.completion], prompt, None)

    def rewards(self, prompts: object, completions: Sequence[str], **details: Any) -> list[float]:
        """Advantages are normalised already, so the learner's own are the same."""
        return [self._sequences[int(text)].advantage for text in completions]

    def model(self) -> Any:
        return self._model

    def pad_id(self) -> int:
        return PAD_ID

    eos_id = pad_id

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        """It shares the actor's."""

    def get_per_token_logps(self, prompt_tokens: Any, completion_tokens: Any) -> Any:
        raise NotImplementedError("the learner scores with its actor")
