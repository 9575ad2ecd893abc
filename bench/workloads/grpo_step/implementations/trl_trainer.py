"""TRL's GRPOTrainer, or a subclass of it, in its own training loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import count, islice, product
from string import ascii_letters, digits
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from bench.workloads.decoding.implementations.vllm_engine import contained
from bench.workloads.grpo_step.implementations import private
from bench.workloads.grpo_step.implementations.timeline import OTHER, Timeline
from bench.workloads.grpo_step.interface import LEARNING_RATE, Step, Stepped
from bench.workloads.grpo_step.policy import lora_config, trained_weights

with contained():  # TRL imports vLLM wherever that is installed.
    from trl import GRPOConfig, GRPOTrainer

OPTIMIZERS = {"adamw": "adamw_torch_fused", "adafactor": "adafactor", "sgd": "sgd"}
# Clipping does its work, but never binds: a clipped gradient would hide a wrong normaliser.
MAX_GRAD_NORM = 1e30
LETTERS = digits + ascii_letters


class Trl:
    """`trainer` takes the arguments of TRL's class. Further keywords go to `GRPOConfig`."""

    def __init__(self, trainer: Callable[..., Any] = GRPOTrainer, **options: Any) -> None:
        self._make_trainer, self._options = trainer, options

    def setup(self, model: Any, step: Step) -> None:
        words = _words(model.config.get_text_config().vocab_size)
        self.step, self.timeline, self._feed = step, Timeline(), _Feed(step.num_prompts, words)
        self._folder = TemporaryDirectory(prefix="rlsweep-")
        model.generation_config.eos_token_id = None
        with (
            contained(),
            patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True),
            private.copying_for_reference(model),
            self.building(model),
        ):
            config = GRPOConfig(self._folder.name, **self.settings(model) | self._options)
            self.trainer = self._make_trainer(
                model,
                reward_funcs=self._feed.reward,
                args=private.on_one_device(config),
                train_dataset=self._feed.dataset,
                processing_class=_tokenizer(words),
                peft_config=lora_config(step.lora_rank),
            )
            self.model = self.trainer.model
            self._recorder = _Recorder(self.model, self.timeline)
            self.trainer.add_callback(self._recorder)
            self.trainer.remove_callback(PrinterCallback)
            self._run_step = private.start_training(self.trainer)
        self.timeline.mark(self.trainer, private.GENERATE, "generate", after="score")
        self.timeline.mark(self.trainer, private.GENERATE_AND_SCORE, None, after="train")
        self.adapt()
        self._allocate_optimizer_state()

    def settings(self, model: Any) -> dict[str, Any]:
        """What makes this step. The rest are TRL's defaults."""
        step = self.step
        return {
            "num_generations": step.group_size,
            "max_completion_length": step.new_tokens,
            "per_device_train_batch_size": step.micro_batch,
            "gradient_accumulation_steps": step.rows // step.micro_batch,
            "gradient_checkpointing": step.checkpointing,
            "beta": step.beta,
            "loss_type": "dapo",
            "scale_rewards": "none",
            "router_aux_loss_coef": 0.0,
            "optim": OPTIMIZERS[step.optimizer],
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "max_grad_norm": MAX_GRAD_NORM,
            "bf16": model.dtype == torch.bfloat16,
            "use_cpu": model.device.type == "cpu",
            "seed": step.seed,
            "shuffle_dataset": False,
            "max_steps": 2**31,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }

    def building(self, model: Any) -> AbstractContextManager[object]:
        """Surrounds the making of the trainer."""
        return nullcontext()

    def adapt(self) -> None:
        """Makes rows end at their lengths. `generate` keeps them all until the longest ends."""
        draw, lengths = getattr(self.trainer, private.DRAW_COMPLETIONS), self.step.lengths

        def draw_and_cut(*arguments: Any, **options: Any) -> tuple[Any, ...]:
            rows, *others = draw(*arguments, **options)
            return [row[:length] for row, length in zip(rows, lengths, strict=True)], *others

        self.trainer.generation_config.max_new_tokens = max(lengths)
        setattr(self.trainer, private.DRAW_COMPLETIONS, draw_and_cut)

    def reset(self) -> None:
        """Makes the optimizer new, but keeps its memory, as a run in progress does."""
        for state in self.trainer.optimizer.state.values():
            for name, value in state.items():
                state[name] = value.zero_() if isinstance(value, torch.Tensor) else value and 0

    def __call__(self, prompts: list[list[int]], rewards: list[float]) -> Stepped:
        self.timeline.switch(OTHER)
        self._feed.load(prompts, rewards)
        self._run_step()
        self.timeline.switch(None)
        return Stepped(self._feed.completions, self._recorder.take_gradients())

    def close(self) -> None:
        self._folder.cleanup()

    def _allocate_optimizer_state(self) -> None:
        """Otherwise a first step would need less memory than any other."""
        for weight in trained_weights(self.model).values():
            weight.grad = torch.zeros_like(weight)
        self.trainer.optimizer.optimizer.step()
        self.model.zero_grad()


class _Feed:
    """A data set of one step, and a reward function that notes the completions."""

    def __init__(self, num_prompts: int, words: list[str]) -> None:
        self._words = words
        self._texts = texts = [words[0]] * num_prompts
        self.dataset = Dataset.from_dict({"group": range(num_prompts)})
        self.dataset.set_transform(lambda rows: {"prompt": [texts[n] for n in rows["group"]]})
        self.completions: list[list[int]] = []

    def load(self, prompts: list[list[int]], rewards: list[float]) -> None:
        self._texts[:] = [" ".join(self._words[token] for token in prompt) for prompt in prompts]
        self._rewards, self.completions = rewards, []

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.completions = completion_ids
        return self._rewards


class _Recorder(TrainerCallback):
    """Marks the optimizer's phase, and keeps the gradients that the trainer drops after it."""

    def __init__(self, model: Any, timeline: Timeline) -> None:
        self._weights, self._timeline = trained_weights(model), timeline
        self._gradients: dict[str, Any] = {}

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._timeline.switch("optimizer")

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._timeline.switch(OTHER)
        self._gradients = {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad
            for name, weight in self._weights.items()
        }

    def take_gradients(self) -> dict[str, Any]:
        gradients, self._gradients = self._gradients, {}
        return gradients


def _words(vocab_size: int) -> list[str]:
    """One for each id, and a last one for an EOS that no row can draw.

    TRL scans all of a step's text, so they are about as short as real tokens. They are of one
    length, since the tokenizer would find a special word inside a longer one.
    """
    length = next(n for n in count(1) if len(LETTERS) ** n > vocab_size)
    return [*map("".join, islice(product(LETTERS, repeat=length), vocab_size + 1))]


def _tokenizer(words: list[str]) -> Any:
    tokenizer = Tokenizer(WordLevel({word: token for token, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=words[0], eos_token=words[-1]
    )
