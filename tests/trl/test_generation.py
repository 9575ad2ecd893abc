"""The trainer with its own decoder, and what it says of the parts that it leaves to TRL."""

import inspect
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlsweep import Generated
from rlsweep.trl import GRPOTrainer
from tests.language_models import make_model
from tests.trl.training import EOS, assert_same, make_trainer, reward, train


def recorded(kind, folder, model=None, given=(), **options):
    """Returns a trainer that really generates, and the list that its completions go to."""
    seen = []

    def noted(completion_ids, **unused):
        seen.extend(completion_ids)
        torch.manual_seed(len(seen))  # on a CPU, sampling and TRL's shuffle share a generator
        return [row % 3 + score for row, score in enumerate(reward(completion_ids))]

    given = {"reward_funcs": noted, **dict(given)}
    return make_trainer(kind, folder, model, script=None, given=given, **options), seen


@pytest.mark.parametrize(
    ("options", "lora"),
    [
        ({"top_k": 1, "repetition_penalty": 1.5}, False),
        ({"top_p": 1e-6, "gradient_checkpointing": True}, True),
        ({"min_p": 1.0}, False),
        ({"generation_kwargs": {"do_sample": False, "max_new_tokens": 5}}, False),
    ],
)
def test_without_chance_a_whole_run_is_trls(options, lora, tmp_path):
    runs, completions = [], []
    for kind in (GRPOTrainer, trl.GRPOTrainer):
        model = make_model()
        model.generation_config.eos_token_id = list(range(100, 130))
        adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        given = {"peft_config": adapter} if lora else {}
        # A group's equal completions cancel, so here the entropy bonus moves the weights.
        trainer, seen = recorded(kind, tmp_path, model, given, entropy_coef=1.0, **options)
        assert kind is trl.GRPOTrainer or trainer.decoder
        runs.append(train(trainer))
        completions.append(seen)
    assert completions[0] == completions[1] and len(set(map(len, seen))) > 1
    assert_same(*runs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_to_stop_as_trl_does(device, tmp_path):
    def brevity(completion_ids, **unused):
        return [(ids[-1] == EOS) - len(ids) / 6 for ids in completion_ids]

    def curve(kind):
        model = make_model(hidden_size=64, num_hidden_layers=1, tie_word_embeddings=False)
        model.model.norm.weight.data *= 0.2  # so that every token is drawn at first
        trainer = make_trainer(
            kind, tmp_path, model, script=None, given={"reward_funcs": brevity}, max_steps=18,
            per_device_train_batch_size=48, gradient_accumulation_steps=2, num_generations=8,
            max_completion_length=6, optim="adamw_torch", learning_rate=0.01,
            lr_scheduler_type="constant", use_cpu=device == "cpu", bf16=device == "cuda",
        )  # fmt: skip
        return np.reshape([entry["reward"] for entry in train(trainer)[1][:-1]], (-1, 3)).mean(1)

    ours, theirs = curve(GRPOTrainer), curve(trl.GRPOTrainer)
    assert ours[0] < -0.7 and ours[-1] > 0.4
    assert ours == pytest.approx(theirs, abs=0.35)


def test_a_seed_fixes_the_completions_and_mixed_precision_reaches_the_decoder(tmp_path):
    runs = []
    for seed in (1, 1, 2):
        trainer, seen = recorded(
            GRPOTrainer, tmp_path, bf16=True, max_steps=1, seed=seed, shuffle_dataset=False
        )
        trainer.train()
        runs.append(seen)
    first, again, other = runs
    assert first == again != other and first[0] != first[1]
    cache = trainer.decoder._runner.cache
    assert (cache.dtype, cache.pages) == (torch.bfloat16, {})


def test_a_tool_is_called_and_its_result_is_continued(tmp_path):
    def double(number: int) -> int:
        """Doubles a number.

        Args:
            number: The number.
        """
        return 2 * number

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.ByteLevel()
    template = files("trl").joinpath("chat_templates/qwen3.jinja").read_text()
    call = '<tool_call>\n{"name": "double", "arguments": {"number": 21}}\n</tool_call><|im_end|>'

    def make(kind):
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=letters, eos_token="<|im_end|>", chat_template=template
        )
        given = {
            "processing_class": tokenizer,
            "tools": [double],
            "train_dataset": Dataset.from_dict({"prompt": [[{"role": "user", "content": "21?"}]]}),
        }
        return recorded(
            kind, tmp_path, make_model(vocab_size=257, max_position_embeddings=2048), given,
            max_completion_length=180, generation_kwargs={"max_new_tokens": 4}, max_steps=1,
            num_generations=2, per_device_train_batch_size=1, gradient_accumulation_steps=2,
        )  # fmt: skip

    ours, seen = make(GRPOTrainer)
    generate, turns = ours.decoder.generate, []

    def call_the_tool_first(*arguments, **options):
        out = generate(*arguments, **options)
        if not turns:
            tokens = torch.tensor([ours.processing_class.encode(call)] * 2)
            out = Generated(tokens, None, tokens >= 0)
        turns.append([row[real].tolist() for row, real in zip(out.tokens, out.mask, strict=True)])
        return out

    ours.decoder.generate = call_the_tool_first
    run = train(ours)
    assert len(turns) == 2 and "42" in ours.processing_class.decode(seen[0])
    theirs, _ = make(trl.GRPOTrainer)
    theirs._generate_single_turn = lambda *_, **__: (turns.pop(0), None, None)
    assert_same(run, train(theirs))


@pytest.mark.parametrize(
    ("name", "own", "options", "why"),
    [
        ("granite", {}, {}, "not granite"),
        ("qwen2", {}, {"generation_kwargs": {"min_new_tokens": 3}}, "min_new_tokens=3"),
        ("qwen2", {}, {"generation_kwargs": {"eos_token_id": [EOS, 77]}}, "77 ends generation"),
        ("qwen2", {"suppress_tokens": [5]}, {}, "suppress_tokens=[5]"),
    ],
)
def test_one_line_says_why_generation_is_trls(name, own, options, why, tmp_path, caplog):
    model = make_model(name)
    model.generation_config.update(**own)
    trainer, seen = recorded(GRPOTrainer, tmp_path, model, loss_type="bnpo", max_steps=1, **options)
    trainer.train()
    (line,) = [record.getMessage() for record in caplog.records if record.name == "rlsweep.trl"]
    assert why in line and "batching (loss_type=bnpo" in line and "scoring" not in line
    assert trainer.decoder is None and len(seen) == 12


def test_a_batch_beyond_the_models_positions_is_generated_by_trl(tmp_path):
    trainer, seen = recorded(
        GRPOTrainer, tmp_path, make_model(max_position_embeddings=9), max_steps=1
    )
    with pytest.warns(UserWarning, match="the model's 9 positions"):
        trainer.train()
    assert len(seen) == 12


def test_a_later_setting_that_the_decoder_lacks_is_left_to_trl(tmp_path):
    trainer, seen = recorded(GRPOTrainer, tmp_path, max_steps=1)
    trainer.generation_config.suppress_tokens = list(range(100))
    with pytest.warns(UserWarning, match="does not generate with suppress_tokens"):
        trainer.train()
    assert min(map(min, seen)) >= 100


def test_an_untested_release_of_trl_gets_a_warning(tmp_path, monkeypatch, recwarn):
    make_trainer(GRPOTrainer, tmp_path)
    assert not [warning for warning in recwarn if "tested with" in str(warning.message)]
    monkeypatch.setattr(trl, "__version__", "1.200.0")
    with pytest.warns(UserWarning, match="tested with TRL 1.20 and 1.21, not 1.200.0"):
        make_trainer(GRPOTrainer, tmp_path)


def test_the_arguments_are_trls():
    assert inspect.signature(GRPOTrainer) == inspect.signature(trl.GRPOTrainer)


def test_without_trl_the_import_says_what_to_install():
    program = "import sys; sys.modules['trl'] = None; import rlsweep.trl"
    failed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'trl>=1.20'" in failed.stderr
