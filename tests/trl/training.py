"""Tiny GRPO runs, by TRL's trainer and by ours, on the same scripted completions."""

import zlib

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.trainer_callback import PrinterCallback

import rlsweep.trl
from tests.language_models import WORDS, make_model

PAD, EOS, LIMIT = 0, 1, 9
TIMES = ("step_time", "runtime", "per_second")


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def make_prompts(count=12):
    """Of 1 to 11 words."""
    source = np.random.default_rng(0)
    texts = [" ".join(source.choice(WORDS[2:], 1 + 5 * n % 11)) for n in range(count)]
    return Dataset.from_dict({"prompt": texts})


def saved(folder, **fields):
    """Returns a maker of models that have a folder, from which TRL loads its reference model."""
    make_model(**fields).save_pretrained(folder / "model")
    return lambda: AutoModelForCausalLM.from_pretrained(folder / "model")


def scripted(prompts, step):
    """Completions of many lengths, of which some reach the limit without an EOS."""
    source = np.random.default_rng([step, zlib.crc32(str(prompts).encode())])
    lengths = source.integers(0, LIMIT + 2, len(prompts))
    return [[*source.integers(2, len(WORDS), n).tolist(), EOS][:LIMIT] for n in lengths]


def reward(completion_ids, **unused):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def make_trainer(kind, folder, model=None, *, script=scripted, given=(), **options):
    """`script` replaces generation. `given` is for the trainer, and `options` for its config."""
    settings = {
        "per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "num_generations": 4,
        "max_completion_length": LIMIT, "max_steps": 2, "logging_steps": 1,
        # Unlike Adam's, SGD's step shows the gradient's scale.
        "optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.0,
        "gradient_checkpointing": False, "bf16": False, "use_cpu": True,
        "report_to": [], "save_strategy": "no", "disable_tqdm": True,
    }  # fmt: skip
    arguments = {
        "reward_funcs": reward,
        "train_dataset": make_prompts(),
        "processing_class": make_tokenizer(),
    }
    config = trl.GRPOConfig(str(folder), **settings | options)
    trainer = kind(make_model() if model is None else model, args=config, **arguments | dict(given))
    trainer.remove_callback(PrinterCallback)
    if script:
        trainer._generate_single_turn = lambda prompts, *unused, **more: (
            script(prompts, trainer.state.global_step), None, None,
        )  # fmt: skip
    return trainer


def weights_of(model):
    whole = {
        name: p.full_tensor() if hasattr(p, "full_tensor") else p
        for name, p in model.named_parameters()
    }
    return {
        name.replace("_checkpoint_wrapped_module.", ""): p.detach().float().cpu().clone()
        for name, p in whole.items()
    }


def train(trainer, **options):
    """Returns each weight's change, and the logged metrics."""
    before = weights_of(trainer.model)
    torch.manual_seed(0)  # for TRL's shuffle
    trainer.train(**options)
    changes = {name: p - before[name] for name, p in weights_of(trainer.model).items()}
    logs = [
        {key: value for key, value in entry.items() if not key.endswith(TIMES)}
        for entry in trainer.state.log_history
    ]
    return changes, logs


def update_error(changes, expected):
    assert changes.keys() == expected.keys()
    ours, theirs = (torch.cat([c[name].ravel() for name in expected]) for c in (changes, expected))
    return ((ours - theirs).norm() / theirs.norm()).item()


def assert_same(run, expected):
    assert update_error(run[0], expected[0]) < 1e-4
    for entry, expected_entry in zip(run[1], expected[1], strict=True):
        assert entry == pytest.approx(expected_entry, rel=2e-4, abs=1e-5)


def assert_trains_as_trl(folder, model=lambda: None, given=dict, **options):
    """`model` and `given` make each trainer's own copy. Returns our trainer."""
    expected = train(make_trainer(trl.GRPOTrainer, folder, model(), given=given(), **options))
    trainer = make_trainer(rlsweep.trl.GRPOTrainer, folder, model(), given=given(), **options)
    assert_same(train(trainer), expected)
    return trainer
