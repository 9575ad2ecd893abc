"""Given the same completions, our trainer makes TRL's updates and logs TRL's metrics."""

import inspect
import pickle
from functools import partial, wraps
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import trl
from peft import LoraConfig, get_peft_model

from rlsweep.trl import GRPOTrainer, forward, regrouping
from rlsweep.trl.forward import breaks_graphs
from tests.language_models import GATED, make_model
from tests.trl.training import (
    assert_same,
    assert_trains_as_trl,
    make_prompts,
    make_trainer,
    saved,
    scripted,
    train,
    update_error,
)

# In the second iteration the ratios are far enough from 1 for every kind of clipping to bind.
OFF_POLICY = {"num_iterations": 2, "epsilon": 0.05}
REGROUPED = {
    "defaults": {},
    "grpo": {"loss_type": "grpo", "delta": 1.1, **OFF_POLICY},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "temperature": 0.7, **OFF_POLICY},
    "dapo": {"epsilon_high": 0.1, "off_policy_mask_threshold": 0.01, **OFF_POLICY},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.05, "scale_rewards": "batch", **OFF_POLICY},
    "sapo": {
        "loss_type": "sapo",
        "multi_objective_aggregation": "normalize_then_sum",
        **OFF_POLICY,
    },
    "luspo": {
        "loss_type": "luspo",
        "importance_sampling_level": "sequence",
        "learning_rate": 0.01,
        **OFF_POLICY,
    },
    "vespo": {"loss_type": "vespo", **OFF_POLICY},
    "kl": {
        "beta": 0.3,
        "use_bias_correction_kl": False,
        "sync_ref_model": True,
        "ref_model_sync_steps": 1,
    },
    "corrected_kl": {"beta": 0.3, "use_bias_correction_kl": True, **OFF_POLICY},
    "truncated": {"mask_truncated_completions": True, "loss_type": "grpo", "pad_to_multiple_of": 8},
    "generations_in_a_step": {"steps_per_generation": 2, "gradient_accumulation_steps": 4},
    "steps_in_a_generation": {
        "steps_per_generation": 3,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
    },
    "iterations_in_a_step": {
        "steps_per_generation": 2,
        "gradient_accumulation_steps": 4,
        "num_iterations": 2,
    },
    "groups_above_a_micro_batch": {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 8,
    },
    "short_last_step": {
        "steps_per_generation": 1,
        "gradient_accumulation_steps": 5,
        "max_steps": 4,
        "loss_type": "grpo",
    },
    "checkpointing": {"gradient_checkpointing": True, "max_grad_norm": 1.0},
    "reentrant": {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": True},
    },
    "fp32_head": {"cast_lm_head_to_fp32": True},
}
NOT_REGROUPED = {
    "bnpo": {"loss_type": "bnpo", **OFF_POLICY},
    "entropy_bonus": {"entropy_coef": 0.5},
    "adaptive_entropy": {
        "use_adaptive_entropy": True,
        "entropy_coef": 0.3,
        "entropy_target": 9.0,
        "max_steps": 3,
    },
}
MODELS = {
    "qwen3": {},
    "llama_biased": {},
    "mistral": {},
    "qwen2_sliding": {},
    "gemma3": {},
    "gemma": {"head_dim": 16},
    "gemma2": {
        "head_dim": 16,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": 3.0,
        "sliding_window": 4,
    },
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.5},
    "cohere": {"logit_scale": 0.3},
    "olmo2": {},
    "phi": {},
    "phi3": {"sliding_window": 4},
    "smollm3": {"no_rope_layer_interval": 2},
}


def lora():
    return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)


@pytest.mark.parametrize("case", REGROUPED | NOT_REGROUPED)
def test_each_option_of_the_loss(case, tmp_path):
    options = (REGROUPED | NOT_REGROUPED)[case]
    trainer = assert_trains_as_trl(tmp_path, saved(tmp_path), **options)
    assert list(trainer.fallbacks) == ([] if case in REGROUPED else ["batching"])


@pytest.mark.parametrize("case", ["bnpo", "entropy_bonus"])
def test_regrouping_would_change_these_updates(case, tmp_path, monkeypatch):
    monkeypatch.setattr(regrouping, "why_rows_must_stay", lambda args: None)
    monkeypatch.setattr(regrouping, "MEANS_OVER_ROWS", ("bnpo",))
    ours, theirs = (
        train(make_trainer(kind, tmp_path, **NOT_REGROUPED[case] | {"max_steps": 1}))[0]
        for kind in (GRPOTrainer, trl.GRPOTrainer)
    )
    assert update_error(ours, theirs) > 0.01


@pytest.mark.parametrize("name", MODELS)
def test_each_family_of_models(name, tmp_path):
    model = partial(make_model, name, **MODELS[name])
    trainer = assert_trains_as_trl(tmp_path, model, max_steps=1, gradient_checkpointing=True)
    assert "scoring" not in trainer.fallbacks


def test_a_new_lora_with_the_base_model_as_reference(tmp_path):
    trainer = assert_trains_as_trl(
        tmp_path, given=lambda: {"peft_config": lora()}, beta=0.3, gradient_checkpointing=True,
        learning_rate=0.01,
    )  # fmt: skip
    assert not trainer.fallbacks


def test_a_trained_lora_with_its_copy_as_reference(tmp_path):
    def model():
        torch.manual_seed(0)
        return get_peft_model(make_model(), lora())

    assert not assert_trains_as_trl(tmp_path, model, beta=0.3, learning_rate=0.01).fallbacks


def test_evaluation(tmp_path):
    trainer = assert_trains_as_trl(
        tmp_path, saved(tmp_path), lambda: {"eval_dataset": make_prompts(4)}, beta=0.3,
        eval_strategy="steps", eval_steps=1, per_device_eval_batch_size=4, num_generations_eval=2,
    )  # fmt: skip
    assert sum("eval_kl" in entry for entry in trainer.state.log_history) == 2


def test_resuming_in_the_middle_of_a_generation(tmp_path):
    options = {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "max_steps": 3}

    def resumed(kind, folder):
        train(make_trainer(kind, folder, save_strategy="steps", save_steps=1, **options))
        trainer = make_trainer(kind, folder, **options)
        return train(trainer, resume_from_checkpoint=str(folder / "checkpoint-1"))

    assert_same(resumed(GRPOTrainer, tmp_path / "ours"), resumed(trl.GRPOTrainer, tmp_path / "trl"))


def test_a_stream_that_runs_out_within_a_step(tmp_path):
    def given():
        return {"train_dataset": make_prompts(4).to_iterable_dataset()}

    assert_trains_as_trl(
        tmp_path, given=given, steps_per_generation=1, max_steps=3, loss_type="grpo"
    )


def test_a_step_whose_rows_are_all_masked(tmp_path):
    def rollout(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        rows = scripted(ids, 0) if trainer.state.global_step else [[5, 6]] * len(ids)
        return {"prompt_ids": ids, "completion_ids": rows, "logprobs": None}

    given = partial(dict, rollout_func=rollout)
    assert_trains_as_trl(tmp_path, given=given, mask_truncated_completions=True)


@pytest.mark.parametrize("quantile", [1.0, 0.4])
def test_a_rollout_function_with_tokens_from_its_environment(quantile, tmp_path):
    def rollout(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        rows = scripted(ids, trainer.state.global_step)
        # A group's first tokens tie in entropy, and rounding would decide a tie at the quantile.
        masks = [[0] + [int(token % 3 > 0) for token in row[1:]] for row in rows]
        return {"prompt_ids": ids, "completion_ids": rows, "logprobs": None, "env_mask": masks}

    given = partial(dict, rollout_func=rollout)
    trainer = assert_trains_as_trl(tmp_path, given=given, top_entropy_quantile=quantile)
    assert trainer.fallbacks["generation"] == "rollout_func is given"
    assert ("batching" in trainer.fallbacks) == (quantile < 1)


@pytest.mark.parametrize("mode", ["token_truncate", "sequence_mask"])
def test_vllms_importance_correction(mode, tmp_path, monkeypatch):
    def generate(prompts, **unused):
        rows = scripted(prompts, 0)
        return prompts, rows, [[[-5.0 - token % 4] for token in row] for row in rows], None, None

    engine = SimpleNamespace(
        generate=generate, sync_weights=lambda: None, sleep=lambda: None, return_sampling_mask=False
    )
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", lambda **unused: engine)
    trainer = assert_trains_as_trl(
        tmp_path, script=None, use_vllm=True, vllm_mode="colocate",
        vllm_importance_sampling_mode=mode,
    )  # fmt: skip
    assert (trainer.decoder, trainer.fallbacks) == (None, {"generation": "use_vllm is set"})
    assert 0 < trainer.state.log_history[0]["sampling/frac_modified_importance_sampling_ratio"] < 1


def test_a_subclass_with_its_own_loss_keeps_its_micro_batches(tmp_path):
    class Squared:
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, inputs).square()

    ours, theirs = (
        make_trainer(type("Mine", (Squared, kind), {}), tmp_path)
        for kind in (GRPOTrainer, trl.GRPOTrainer)
    )
    assert_same(train(ours), train(theirs))
    assert ours.fallbacks == {"batching": "Mine overrides _compute_loss"}


@pytest.mark.parametrize(
    ("name", "fields", "why"),
    [
        ("opt", {"dropout": 0.0}, "opt is not among"),
        ("gemma2", {"head_dim": 16}, "attn_logit_softcapping=50"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        (
            "mixtral",
            GATED | {"num_local_experts": 2, "experts_implementation": "eager"},
            "mixtral is not among",
        ),
    ],
)
def test_other_models_are_scored_by_trl(name, fields, why, tmp_path):
    trainer = assert_trains_as_trl(tmp_path, partial(make_model, name, **fields), max_steps=1)
    assert why in trainer.fallbacks["scoring"]


def test_layers_that_checkpoint_in_their_forward_as_in_newer_transformers(tmp_path, monkeypatch):
    layer, recomputed = type(make_model().model.layers[0]), []
    forward = inspect.unwrap(layer.forward)

    @wraps(forward)
    def forward_with_checkpointing(self, *args, **kwargs):
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            return self._gradient_checkpointing_func(partial(forward, self, **kwargs), *args)
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(layer, "forward", forward_with_checkpointing)
    monkeypatch.setattr(layer, "__call__", torch.nn.Module.__call__)
    trainer = assert_trains_as_trl(tmp_path, gradient_checkpointing=True)
    assert trainer.fallbacks == {}

    first, last = trainer.model.model.layers[0], trainer.model.model.norm
    first.input_layernorm.register_forward_hook(lambda *unused: recomputed.append(1))
    last.register_forward_hook(lambda *unused: recomputed.append(-1))
    trainer.train()
    assert recomputed.count(1) == 2 * recomputed.count(-1) > 0


def double_the_loss(trainer):
    compute = trainer.compute_loss
    trainer.compute_loss = lambda *arguments, **options: 2 * compute(*arguments, **options)


def resize_the_head(trainer):
    torch.manual_seed(0)
    trainer.model.resize_token_embeddings(208, mean_resizing=False)


@pytest.mark.parametrize("change", [double_the_loss, resize_the_head])
def test_a_change_after_the_trainer_was_made(change, tmp_path):
    runs = []
    for kind in (GRPOTrainer, trl.GRPOTrainer):
        trainer = make_trainer(kind, tmp_path, make_model(tie_word_embeddings=False))
        change(trainer)
        runs.append(train(trainer))
    assert_same(*runs)


def test_the_model_can_still_be_pickled(tmp_path):
    model, ids = make_trainer(GRPOTrainer, tmp_path).model, torch.tensor([[5, 6, 7]])
    assert pickle.loads(pickle.dumps(model))(ids).logits.equal(model(ids).logits)


@pytest.mark.parametrize("use_dora", [False, True])
def test_layers_with_dora_are_not_compiled(use_dora):
    model = get_peft_model(make_model(), LoraConfig(r=4, use_dora=use_dora))
    assert breaks_graphs(model) == use_dora


@pytest.mark.parametrize(
    ("width", "options", "is_kept"),
    [
        (100, OFF_POLICY, True),
        (100, {"entropy_coef": 0.1}, True),
        (100, {"gradient_checkpointing": True}, False),
        (99, {}, False),
    ],
)
def test_logits_are_kept_only_beside_larger_activations(width, options, is_kept, tmp_path):
    with patch.object(forward, "fused_logprobs", wraps=forward.fused_logprobs) as head:
        assert_trains_as_trl(tmp_path, lambda: make_model(intermediate_size=width), **options)
    assert {call.kwargs["keep_logits"] for call in head.mock_calls} == {is_kept}
