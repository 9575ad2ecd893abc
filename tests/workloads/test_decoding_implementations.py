"""Every entry of the two workloads, with its real library."""

import gc
import threading
import weakref
from importlib.util import find_spec

import pytest
import torch
from hydra.utils import instantiate

from bench.core.check import explain_failures
from bench.core.errors import Unavailable
from bench.run.plan import plan_points
from bench.run.worker.implementation import Implementation
from bench.workloads.decoding.implementations.flash_model import require_supported
from bench.workloads.decoding.problem import DecodingProblem
from tests.language_models import make_model
from tests.planted import only
from tests.planted.decoding import verdict

ANYWHERE = ["hf", "hf_static", "graph"]
FLASH = ["hf_flash", "flash_attn", "flash_attn_graph"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDER = ["model.hidden_size=256"]  # heads of 64, which every build of flash-attn has
CASES = {
    "qwen2": ["workload=rollout", "model=tiny", "workload.new_tokens=4"],
    "qwen3": ["workload=rollout", "model=tiny", "model.model_type=qwen3", "workload.new_tokens=4"],
    "llama": ["workload=generation", "model=tiny", "model.model_type=llama"],
    "opt": ["workload=generation", "model=tiny_opt"],
    "opt_post_norm": [
        "workload=generation", "model=tiny_opt", "model.layer_width=512",
        "model.do_layer_norm_before=false",
    ],
    "ragged": ["workload=generation", "model=tiny", "workload.ragged=true", "batch_size=4"],
    "ragged_opt": ["workload=generation", "model=tiny_opt", "workload.ragged=true"],
    "uneven": [
        "workload=rollout", "model=tiny", "workload.num_prompts=2", "workload.prompt_len=9",
        "workload.lengths=long_tail", "workload.temperature=0.7", "batch_size=3",
    ],
    "one_token": ["workload=rollout", "model=tiny", "workload.new_tokens=1", "batch_size=1"],
    "sampled": [
        "workload=generation", "model=tiny", "workload.temperature=0.7", "workload.top_k=20",
        "workload.top_p=0.8",
    ],
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "name", [*ANYWHERE, *(pytest.param(name, marks=pytest.mark.gpu) for name in FLASH)]
)
def test_case(name, case):
    if name in FLASH:
        pytest.importorskip("flash_attn")
    (planned,) = plan_points([*CASES[case], *WIDER, "dtype=bf16", f"only={name}"], multirun=False)
    problem, implementation = (
        DecodingProblem(planned.point, DEVICE),
        Implementation(planned.entries[0]),
    )
    if name.startswith("flash") and case in ("qwen3", "ragged", "ragged_opt"):
        with pytest.raises(Unavailable, match=r"qwen3|padded"):
            implementation.step("setup", *problem.setup_arguments())
        return
    implementation.step("setup", *problem.setup_arguments())
    # Compiling each case would take many minutes; a launch below uses the compiler.
    with torch.compiler.set_stance("force_eager"):
        for prepare in (problem.prepare_probe, problem.prepare):
            assert explain_failures(problem.check(prepare(implementation.function)())) is None
            problem.change_inputs()
    assert problem.restore_inputs() == []


@pytest.mark.parametrize("case", ["qwen3", "ragged", "uneven", "one_token"])
@pytest.mark.parametrize(
    "name", ["hf_continuous", "sglang", pytest.param("vllm", marks=pytest.mark.gpu)]
)
def test_an_engine_passes_on_its_logprobs(name, case):
    if name != "hf_continuous" and not find_spec(name):
        pytest.skip(f"{name} is not installed")
    (planned,) = plan_points([*CASES[case], *WIDER, "dtype=bf16", f"only={name}"], multirun=False)
    engine, threads = instantiate(planned.entries[0].config), threading.active_count()
    try:
        assert verdict(DecodingProblem(planned.point, DEVICE), engine) is None
    finally:
        engine.close()
    assert name == "vllm" or threading.active_count() == threads


@pytest.mark.gpu
def test_a_closed_vllm_leaves_no_layer_alive():
    pytest.importorskip("vllm")
    (planned,) = plan_points([*CASES["qwen3"], *WIDER, "dtype=bf16", "only=vllm"], multirun=False)
    engine = instantiate(planned.entries[0].config)
    assert verdict(DecodingProblem(planned.point, DEVICE), engine) is None
    (layers,) = engine._llm.apply_model(lambda model: weakref.WeakSet(model.modules()))
    assert layers
    engine.close()
    gc.collect()
    assert not layers


@pytest.mark.parametrize("name", ["hf_continuous", "vllm", "sglang"])
def test_an_engine_that_filters_in_another_way_says_so(name):
    (planned,) = plan_points([*CASES["sampled"], f"only={name}"], multirun=False)
    with pytest.raises(Unavailable, match="top-k"):
        verdict(DecodingProblem(planned.point, DEVICE), instantiate(planned.entries[0].config))


def test_the_static_cache_keeps_its_addresses_for_the_graphs():
    (planned,) = plan_points([*CASES["qwen2"], "only=hf_static"], multirun=False)
    problem, implementation = (
        DecodingProblem(planned.point, DEVICE),
        Implementation(planned.entries[0]),
    )
    implementation.step("setup", *problem.setup_arguments())
    keys = []
    implementation.function._model.register_forward_hook(
        lambda model, inputs, out: keys.append(out.past_key_values.layers[0].keys)
    )
    with torch.compiler.set_stance("force_eager"):
        for _ in range(2):
            problem.prepare(implementation.function)()
    assert (len(keys), len({tensor.data_ptr() for tensor in keys})) == (8, 1)


@pytest.mark.parametrize(
    ("name", "message"), [("qwen3", "not qwen3"), ("opt_bare", "this variant of opt")]
)
def test_flash_attn_names_what_it_does_not_run(name, message):
    with pytest.raises(Unavailable, match=message):
        require_supported(make_model(name))


def test_a_rollout_has_every_row_and_metric(launch):
    run = launch("workload=rollout", "measure.samples=2", "workload.new_tokens=5")
    assert run.code == 0
    assert {row["implementation"]: row["status"] for row in run.rows} == {
        **dict.fromkeys(ANYWHERE, "ok"),
        **dict.fromkeys(FLASH, "unavailable"),
    }
    assert "pip install --no-build-isolation" in run["flash_attn_graph"]["reason"]
    assert run.results()[0]["implementations"]["hf_static"]["compile_ms"] > 0
    for row in (run[name] for name in ANYWHERE):
        assert "recompiled" not in row["flags"]
        assert 0 < row["prefill_ms"] + row["decode_ms"] <= row["generate_ms"]
        assert row["generate_ms"] + row["score_ms"] <= row["median_ms"]
        assert row["decode_step_ms"] == pytest.approx(row["decode_ms"] / 4)
        assert row["tokens_per_s"] == pytest.approx(4 * 5 / row["median_ms"] * 1e3)
        assert 0 <= row["logprob_gap"] <= row["logprob_gap_max"] < 0.3
        moments = ["model_loaded", "before_generating", "after_generating", "after_forward"]
        memory = [row[f"{moment}_gib"] for moment in (*moments, "peak_memory")]
        assert memory == sorted(memory)
        assert memory[3] > 2 * memory[0]
    assert "logprob" in run.out and "generating" in run.out


def test_uneven_groups_beside_the_engines(launch):
    chosen = only("graph", "vllm", "sglang", "hf_continuous")
    run = launch(*CASES["uneven"], chosen, "workload.score_rows=0", "measure.samples=2")
    statuses = [run[name]["status"] for name in ("graph", "vllm", "hf_continuous")]
    assert statuses == ["ok", "unavailable", "ok"]
    assert "pip install" in run["vllm"]["reason"] and "[sglang]" in run["sglang"]["reason"]
    assert "score_ms" not in run["graph"]
    engine = run["hf_continuous"]
    assert 0 < engine["reserved_pool_gib"] <= engine["extra_memory_gib"]
    assert engine["tokens_per_s"] == pytest.approx(32 / engine["median_ms"] * 1e3)


def test_generation_over_batch_sizes(launch):
    run = launch("workload=generation", only("graph"), "measure.samples=2", "-m", "batch_size=1,3")
    assert [(row["batch_size"], row["dtype"], row["status"]) for row in run.rows] == [
        (1, "fp16", "ok"),
        (3, "fp16", "ok"),
    ]
    assert all(row["prefill_floor_ratio"] > 0 < row["decode_floor_ratio"] for row in run.rows)
    assert "score_ms" not in run.rows[0]
    assert "model.weights=random" in run.out


def test_an_unsupported_architecture_is_unavailable_by_name(launch, tmp_path):
    make_model("gemma", head_dim=12).config.save_pretrained(tmp_path / "gemma")
    model = ["model=hf", f"model.id={tmp_path / 'gemma'}", "seq_len=4", "batch_size=1"]
    run = launch("workload=generation", *model, only("hf", "graph"), "measure.samples=1")
    assert (run.code, run["hf"]["status"], run["graph"]["status"]) == (0, "ok", "unavailable")
    assert "not gemma" in run["graph"]["reason"]


def test_a_model_that_cannot_fit_is_never_built(launch):
    run = launch("workload=generation", "model=opt_66b", "batch_size=4096", only("hf", "graph"))
    assert (run.code, {row["status"] for row in run.rows}) == (0, {"oom"})
    assert all("by estimate" in row["reason"] for row in run.rows)
