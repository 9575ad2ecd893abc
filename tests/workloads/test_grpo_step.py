import copy
import gc
import os
import sys
import weakref
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.convert_frame import register_bytecode_hook
from transformers import AutoConfig, AutoModelForCausalLM
from trl import GRPOConfig

from bench.core.check import explain_failures
from bench.core.errors import InputError
from bench.run.plan import plan_points
from bench.workloads.decoding.model import transformers_config
from bench.workloads.grpo_step import check
from bench.workloads.grpo_step.implementations import trl_trainer
from bench.workloads.grpo_step.implementations.ours import Rlsweep
from bench.workloads.grpo_step.implementations.pool import pool_blocks
from bench.workloads.grpo_step.implementations.trl_continuous import TrlContinuous
from bench.workloads.grpo_step.implementations.trl_trainer import Trl
from bench.workloads.grpo_step.implementations.trl_vllm import TrlVllm
from bench.workloads.grpo_step.policy import trained_weights
from tests.language_models import save_checkpoint
from tests.planted.grpo_step import Scales, Unpadded
from tests.planted.judging import DEVICE, make_problem

UNPADDED = {"pad_to_multiple_of": None}
# Enough tokens for the test of the sampling, in few steps of generation.
MANY_TOKENS = ["workload.lengths=fixed", "batch_size=16", "workload.micro_batch=32"]


def step_problem(*overrides):
    return make_problem(["workload=grpo_step", *overrides])


def point_of(*overrides):
    return plan_points(["workload=grpo_step", *overrides], multirun=False)[0].point


def complaints(problem, trainer, timed_calls=1):
    """Of the first call, and of timed ones."""
    trainer.setup(*problem.setup_arguments())
    found = []
    for variant in range(timed_calls + 1):
        problem.vary_inputs(variant)
        trainer.reset()
        outputs = (problem.prepare if variant else problem.prepare_probe)(trainer)()
        found.append(explain_failures(problem.check(outputs)))
    trainer.close()
    return "; ".join(filter(None, found))


def test_a_launch_reports_phases_that_add_up_with_their_floors_and_memory(launch):
    run = launch(
        "workload=grpo_step", "workload.beta=0.04", "measure.samples=1", "measure.warmup=0"
    )
    assert run["trl_vllm"]["status"] == "unavailable"
    for row in map(run.__getitem__, ["trl", "trl_continuous", "rlsweep"]):
        phases = ["generate", "score", "train", "optimizer"]
        assert row["status"] == "ok" and row["gradient_error"] < 1e-5
        total_ms = sum(row[f"{name}_ms"] for name in [*phases, "other"])
        assert total_ms == pytest.approx(row["median_ms"], rel=0.1)
        assert all(row[f"{name}_floor_ratio"] > 0 for name in phases)
        assert max(row[f"{name}_peak_gib"] for name in phases) == row["peak_memory_gib"]
        assert row["optimizer_peak_gib"] < row["train_peak_gib"]


@pytest.mark.gpu
@pytest.mark.parametrize("lora_rank", [0, 8])
def test_every_trainer_passes_on_a_gpu(launch, lora_rank):
    sizes = ["model.hidden_size=256", "dtype=bf16", f"workload.lora_rank={lora_rank}", *MANY_TOKENS]
    run = launch("workload=grpo_step", *sizes, "measure.samples=1", hardware="single_gpu")
    ran = {row["implementation"]: row["status"] for row in run.rows}
    assert ran.pop("trl_vllm") in ("ok", "unavailable") and set(ran.values()) == {"ok"}


def test_a_prompts_text_is_as_short_as_real_text_and_gives_its_ids_back():
    words = trl_trainer._words(151936)
    text = " ".join(words)
    assert len(text) <= 4 * len(words)
    assert trl_trainer._tokenizer(words)(text).input_ids == [*range(151937)]


def test_the_check_sweep_passes_our_trainer():
    for planned in plan_points(["sweep=check_grpo_step"], multirun=False):
        problem = planned.point.workload.build(planned.point, DEVICE)
        assert complaints(problem, Rlsweep(**UNPADDED), timed_calls=0) == "", planned.overrides


def test_continuous_batching_keeps_the_models_rope_in_bf16():
    trainer = TrlContinuous(**UNPADDED)
    assert complaints(step_problem("dtype=bf16", "workload.lora_rank=4"), trainer) == ""
    assert trainer.model.get_base_model().model.rotary_emb.inv_freq.dtype == torch.float32
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.bfloat16}


def test_continuous_batching_raises_what_its_thread_met():
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    problem, trainer = step_problem(), TrlContinuous(**UNPADDED)
    trainer.setup(*problem.setup_arguments())
    trainer.model.model.layers[0].register_forward_pre_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        problem.prepare(trainer)()


def test_a_checkpoint_needs_no_folder_for_its_reference_policy(tmp_path):
    save_checkpoint(tmp_path)
    model = ["model=hf", f"model.id={tmp_path}", "model.weights=pretrained", "dtype=fp32"]
    sizes = ["num_prompts=1", "prompt_len=4", "new_tokens=4", "beta=0.1"]
    point = point_of(*model, *(f"workload.{size}" for size in sizes))
    assert complaints(point.workload.build(point, DEVICE), Unpadded()) == ""


def test_the_reason_names_a_normaliser_that_is_off_by_a_thousandth():
    assert "is 1.001 times the reference's" in complaints(step_problem(), Scales(1.001), 0)


@pytest.mark.parametrize(
    "plain, own, passes",
    [([1.1, 1.1], 1.15, True), ([1.1, 0.9], 1.15, False), ([1.1, 0.9], 1.05, True)],
)
def test_a_scale_may_err_further_only_where_plain_codes_does(plain, own, passes):
    def gaps(found):
        return check._gaps({"weight": torch.tensor(found)}, {"weight": torch.ones(2)})

    found = check._judge_gradient(gaps([own, own]), gaps(plain), ["weight"], floor=1e-4)
    assert found["gradient"].passes and found["gradient_scale"].passes == passes


def test_rows_beyond_those_that_set_the_bound_are_checked():
    class DropsTheLastGroup(Unpadded):
        def __call__(self, prompts, rewards):
            return super().__call__(prompts, [*rewards[:-4], 0, 0, 0, 0])

    problem = step_problem("workload.num_prompts=5", "workload.micro_batch=20")
    assert complaints(problem, Unpadded(), 0) == ""
    assert complaints(problem, DropsTheLastGroup(), 0).startswith("gradient errs")


def test_long_rows_are_checked_under_checkpointing(monkeypatch):
    monkeypatch.setattr("bench.workloads.grpo_step.reference.CHECKPOINT_BEYOND", 0)
    assert complaints(step_problem("workload.lora_rank=2", "workload.beta=1"), Unpadded(), 0) == ""


def test_a_change_to_a_frozen_weight_is_caught():
    class ChangesTheBase(Unpadded):
        def reset(self):
            super().reset()
            self.model.get_input_embeddings().weight[0, 0] += 1

    found = complaints(step_problem("workload.lora_rank=2"), ChangesTheBase(), 0)
    assert found.endswith("embed_tokens.weight, which is frozen")


def test_a_group_of_equal_rows_is_not_refused():
    problem = step_problem("model.vocab_size=2", "workload.new_tokens=1", "batch_size=2")
    assert complaints(problem, Unpadded(), timed_calls=4) == ""


def test_greedy_completions_are_caught():
    greedy = Unpadded(generation_kwargs={"do_sample": False})
    assert complaints(step_problem(*MANY_TOKENS), greedy, 0).startswith("sampling")


def test_trainers_in_one_process_keep_their_own_precision():
    problem, trainers = step_problem(), [Unpadded(), Unpadded(bf16=True)]
    for trainer in trainers:
        trainer.setup(*problem.setup_arguments())
    found = []
    for trainer in trainers:
        trainer.reset()
        found.append(problem.check(problem.prepare(trainer)())["gradient"].passes)
    assert found == [True, False]


def test_a_machine_with_several_gpus_trains_on_one(monkeypatch):
    def sees_eight(*arguments, **options):
        config = GRPOConfig(*arguments, **options)
        config._n_gpu = 8
        return config

    monkeypatch.setattr(f"{Trl.__module__}.GRPOConfig", sees_eight)
    trainer = Trl()
    trainer.setup(*step_problem().setup_arguments())
    assert trainer.trainer.args.train_batch_size == trainer.step.micro_batch


def test_set_up_sends_no_telemetry_and_leaves_the_optimizers_state(monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.utils._telemetry._start_telemetry_thread", lambda: None)
    monkeypatch.setattr("huggingface_hub.utils._telemetry._TELEMETRY_QUEUE.put", sent.append)
    trainer, before = Unpadded(), dict(os.environ)
    trainer.setup(*step_problem().setup_arguments())
    assert (sent, dict(os.environ)) == ([], before)
    assert len(trainer.trainer.optimizer.state) == len(trained_weights(trainer.model))
    trainer.trainer._send_telemetry()
    assert len(sent) == 1


class Platform:
    _global_graph_pool = None


class StandInForVllm:
    """As much of `vllm.LLM` as TRL uses, with weights of its own that start at random."""

    LAYERWISE_INFO: ClassVar = weakref.WeakKeyDictionary()

    def __init__(self, model, **options):
        self.options = options
        self.own = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).eval()
        runner = SimpleNamespace(model=self, reload_weights=self.reload_weights)
        self.llm_engine = SimpleNamespace(
            model_executor=SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner)),
            engine_core=SimpleNamespace(shutdown=dist.destroy_process_group),
            reset_encoder_cache=lambda: None,
            _finalizer=weakref.finalize(self, self.own.zero_grad),
        )
        assert Platform._global_graph_pool is None, "the last engine's pool is dead"
        Platform._global_graph_pool = object()
        register_bytecode_hook(self.bytecode_hook)  # as for Qwen3, whose first hook vLLM forgets

    def bytecode_hook(self, old_code, new_code):
        pass

    bytecode_hook.__module__ = "vllm.compilation.wrapper"

    def load_weights(self, weights_iterator, is_checkpoint_format=True):
        assert not self.own.load_state_dict(dict(weights_iterator), strict=False).unexpected_keys

    def reload_weights(self, **arguments):
        self.load_weights(**arguments)
        self.LAYERWISE_INFO.update({layer: layer.load_state_dict for layer in self.own.modules()})

    def apply_model(self, function):
        return [function(self.own)]

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, sampling_params, use_tqdm):
        ids = torch.tensor([prompt["prompt_token_ids"] for prompt in prompts])
        lengths = [params.max_tokens for params in sampling_params]
        rows = self.own.generate(
            ids, do_sample=True, top_k=0, max_new_tokens=max(lengths), eos_token_id=None
        )[:, ids.shape[1] :].tolist()
        logprob = {0: SimpleNamespace(rank=1, logprob=0.0)}
        drawn = [
            SimpleNamespace(token_ids=row[:length], logprobs=[logprob] * length)
            for row, length in zip(rows, lengths, strict=True)
        ]
        return [SimpleNamespace(prompt_token_ids=None, outputs=[row]) for row in drawn]


class Params(SimpleNamespace):
    def clone(self):
        return copy.copy(self)


@pytest.fixture
def vllm(monkeypatch, tmp_path):
    registry = SimpleNamespace(get_supported_archs=lambda: ["Qwen2ForCausalLM"])
    module = SimpleNamespace(LLM=StandInForVllm, ModelRegistry=registry)
    monkeypatch.setitem(sys.modules, "vllm", module)
    monkeypatch.setitem(sys.modules, "vllm.envs", SimpleNamespace(VLLM_CACHE_ROOT=tmp_path))
    platforms = SimpleNamespace(current_platform=Platform())
    monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
    layerwise = "vllm.model_executor.model_loader.reload.layerwise"
    monkeypatch.setitem(sys.modules, layerwise, StandInForVllm)
    monkeypatch.setattr(Platform, "_global_graph_pool", None)
    names = {"is_vllm_available": lambda min_version=None: not min_version, "LLM": None}
    for name, value in (names | {"SamplingParams": Params}).items():
        monkeypatch.setattr(f"trl.generation.vllm_generation.{name}", value, raising=False)
    return module


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_trl_sends_the_engine_each_calls_weights_and_lengths(vllm, lora_rank):
    problem = step_problem(*MANY_TOKENS[1:], f"workload.lora_rank={lora_rank}")
    assert complaints(problem, TrlVllm(**UNPADDED)) == ""
    assert not dist.is_initialized() and "RANK" not in os.environ


def test_an_engine_can_start_again_and_the_first_is_freed_in_one_collection(vllm):
    def start_and_close():
        trainer = TrlVllm(**UNPADDED)
        trainer.setup(*step_problem().setup_arguments())
        trainer._llm.reload_weights(weights_iterator=[])
        weights = weakref.ref(trainer._llm.own)
        trainer.close()
        return weights

    others_layer = torch.nn.Identity()
    StandInForVllm.LAYERWISE_INFO[others_layer] = None
    with register_bytecode_hook(lambda old_code, new_code: None) as foreign:
        engines = [start_and_close(), start_and_close()]
        assert foreign.id in foreign.hooks_dict_ref()
    gc.collect()
    assert [weights() for weights in engines] == [None, None]
    assert others_layer in StandInForVllm.LAYERWISE_INFO


def test_an_engine_with_stale_weights_is_caught(vllm):
    class Stale(TrlVllm):
        def adapt(self):
            super().adapt()
            self.trainer.vllm_generation.sync_weights()
            self.trainer.vllm_generation.sync_weights = lambda: None

    problem = step_problem(*MANY_TOKENS, "workload.new_tokens=32")
    assert complaints(problem, Stale(**UNPADDED), 0).startswith("sampling errs")


def test_an_engines_pool_leaves_room_to_train_under_a_limit():
    def pool_gib(*overrides):
        point = point_of("model=qwen3_4b", "dtype=bf16", "workload.lora_rank=16", *overrides)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                transformers_config(point.model), dtype=torch.bfloat16
            )
        blocks = pool_blocks(model, point.workload.step(point), 16, None, copies=1)
        return blocks * 16 * (2 * 36 * 8 * 128 * 2) / 2**30

    assert pool_gib() == pytest.approx((16 * 256 + 128 * 1024) * 144 / 2**20, rel=0.05)
    assert pool_gib("hardware.memory_limit_gib=24") == pytest.approx((24 - 2 * 7.49) / 3, rel=0.01)


@pytest.mark.parametrize(
    ("lora_rank", "beta", "optimizer"), [(0, 0, "adamw"), (0, 1, "sgd"), (4, 1, "adamw")]
)
def test_the_memory_estimate_is_what_a_trainer_holds(lora_rank, beta, optimizer):
    settings = {"lora_rank": lora_rank, "beta": beta, "optimizer": optimizer}
    point = point_of("model=tiny", *(f"workload.{key}={value}" for key, value in settings.items()))
    trainer = Unpadded()
    trainer.setup(*point.workload.build(point, DEVICE).setup_arguments())
    held = [*trainer.model.parameters(), *trained_weights(trainer.model).values()]
    held += trainer.trainer.ref_model.parameters() if trainer.trainer.ref_model else []
    held += [t for state in trainer.trainer.optimizer.state.values() for t in state.values()]
    estimate = point.workload.work(point).bytes_resident
    assert estimate == pytest.approx(sum(tensor.nbytes for tensor in held), rel=0.01)


def test_the_floor_counts_each_prompt_once_and_no_padding():
    point = point_of("dtype=bf16")
    lengths, work = point.workload.step(point).lengths, point.workload.work(point)
    products = (16 * 256 + sum(lengths)) * 1.31e9 + sum(lengths) * 151936 * 1536
    assert work.phases["train"].flops == pytest.approx(6 * products, rel=0.05)
    assert list(work.phases) == ["generate", "train", "optimizer"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("workload.micro_batch=3", "must divide the step's 128 rows"),
        ("workload.micro_batch=0", "workload.micro_batch=0: must be"),
        ("batch_size=1", "needs two rows"),
        ("dtype=fp16", "use bf16 or fp32"),
        ("workload.optimizer=adam", "did you mean adamw?"),
        ("workload.beta=-1", "workload.beta=-1.0: must be"),
        ("workload.lora_rank=-1", "workload.lora_rank=-1: must be"),
        ("workload.prompt_len=null", "needs a number"),
        ("workload.new_tokens=1000000", "positions of qwen2_5_1_5b"),
        ("find_max=workload.lora_rank", "starts from workload.lora_rank=0"),
        ("find_max=new_tokens", "did you mean workload.new_tokens?"),
        ("find_max=workload.beta", "find_max=workload.beta: unknown value"),
        ("find_max=workload.checkpointing", "find_max=workload.checkpointing: unknown value"),
    ],
)
def test_bad_settings_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        point_of(override)
