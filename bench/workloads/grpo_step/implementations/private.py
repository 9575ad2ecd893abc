"""Every use of a private name of TRL, transformers or accelerate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any
from unittest.mock import patch

from accelerate.state import AcceleratorState
from transformers.generation.continuous_batching import ContinuousBatchingManager

# The methods of TRL's trainer that generate, and that also score what was generated.
GENERATE, GENERATE_AND_SCORE = "_generate", "_generate_and_score_completions"
DRAW_COMPLETIONS = "_generate_single_turn"  # returns their lists of ids, and then more


class _Started(Exception):
    """`train` has prepared everything, and is about to run its first epoch."""


def on_one_device(arguments: Any) -> Any:
    """transformers would use every GPU that it sees, and TRL refuses that."""
    arguments._n_gpu = min(1, arguments.n_gpu)
    return arguments


def start_training(trainer: Any) -> Callable[[], None]:
    """Runs `train` up to its loop, and returns a function that runs one epoch of that loop.

    A `train` for each step would also empty the allocator's cache and wrap the model again.
    """
    epochs: list[Callable[[], None]] = []
    run_epoch = trainer._run_epoch

    def stop(**arguments: Any) -> None:
        epochs.append(partial(run_epoch, **arguments))
        raise _Started

    with patch.object(trainer, "_run_epoch", stop), suppress(_Started):
        trainer.train()
    # accelerate keeps its settings in one dict for the process, which each new trainer overwrites.
    return patch.dict(AcceleratorState._shared_state, dict(AcceleratorState._shared_state))(
        epochs.pop()
    )


@contextmanager
def copying_for_reference(model: Any) -> Iterator[None]:
    """TRL would load its reference policy from the model's folder, and random weights have none."""
    with patch("trl.trainer.grpo_trainer.create_model_from_path", lambda *_, **__: deepcopy(model)):
        yield


@contextmanager
def raising_batching_errors() -> Iterator[None]:
    """Continuous batching only logs what ends its thread, so `oom` would be another failure."""
    errors: list[Exception] = []
    handle = ContinuousBatchingManager._handle_critical_error

    def note(manager: Any, error: Exception, *others: Any) -> None:
        errors.append(error)
        handle(manager, error, *others)

    try:
        with patch.object(ContinuousBatchingManager, "_handle_critical_error", note):
            yield
    finally:
        if errors:
            raise errors.pop(0)
