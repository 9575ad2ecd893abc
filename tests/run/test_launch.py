import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from bench import aggregate
from bench.core.cpu import cpu_model
from bench.run.pool.probes import device_info
from tests.planted import entry, only

FEW = "measure.samples=3"


def test_multirun_with_the_flag_among_the_overrides(launch):
    run = launch("workload=grpo_loss", only("eager", "fused"), "-m", "seq_len=16,32", FEW)
    assert run.code == 0
    assert sorted((row["seq_len"], row["implementation"]) for row in run.rows) == [
        (16, "eager"), (16, "fused"), (32, "eager"), (32, "fused"),
    ]  # fmt: skip
    assert sum(row["winner"] for row in run.rows) == 2
    assert [result["config"]["seq_len"] for result in run.results()] == [16, 32]
    assert run.out.startswith("2 points on ")
    assert "cannot be known in advance.\n[1/2] grpo_loss tiny seq_len=16\n" in run.out
    assert re.search(r"\[2/2\] grpo_loss tiny seq_len=32 \(.*\d+ (s|min) left\)", run.out)
    assert "fused: its CPU path is only for checking correctness" in run.out
    *_, page = words = shlex.split(run.out.splitlines()[-1].partition("report with plots: ")[2])
    assert aggregate.main(words[words.index("bench.aggregate") + 1 :]) == 0
    assert Path(shutil.which(words[0])).absolute().parent == Path(sys.executable).parent
    assert "its CPU path is only for checking correctness" in Path(page).read_text()
    assert "\x1b" not in run.out


def test_result_keeps_samples_and_provenance(launch):
    run = launch(only("eager"), FEW, "measure.warmup=2", "dtype=Float32", hardware="auto")
    (result,) = run.results()
    outcome, provenance = result["implementations"]["eager"], result["provenance"]
    assert result["format_version"] == 1
    assert (len(outcome["samples_ms"]), len(outcome["warmup_ms"])) == (3, 2)
    assert outcome["check"].keys() == outcome["recheck"].keys() >= {"loss", "grad_weight"}
    assert outcome["timer"] in ("perf_counter", "cuda_events")
    assert provenance["device"]["versions"]["torch"] == torch.__version__
    assert provenance["host_cpu"] == cpu_model()
    assert "measure.warmup=2" in provenance["command"]
    head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout
    assert provenance["git_commit"] == (head.strip() or None)
    config = yaml.safe_load(next(run.folder.rglob("config.yaml")).read_text())
    assert (config["dtype"], config["seq_len"]) == ("fp32", 128)
    assert run["eager"]["hardware"] == ("single_gpu" if torch.cuda.is_available() else "cpu")


def test_a_changed_preset_shows_in_the_title(launch):
    run = launch(only("eager"), FEW, "model.vocab_size=50", "workload.beta=0.5")
    assert "dtype=bf16 model.vocab_size=50 workload.beta=0.5 on" in run.out


def test_replicates_and_later_launches_join_one_table(launch):
    launch(only("eager"), FEW, "measure.replicates=2")
    run = launch(only("fused"), "measure.samples=7", "timeout_s=99")
    assert (run["eager"]["runs"], run["eager"]["samples"]) == (2, 6)
    assert run["fused"]["speedup"] == run["eager"]["median_ms"] / run["fused"]["median_ms"]


def test_variants_are_rows_and_can_be_chosen(launch):
    variants = "+workload.implementations.fused.variants={chunk_tokens:[16,null]}"
    run = launch(variants, "only=fused", FEW)
    names = {row["implementation"] for row in run.rows}
    assert names == {"fused[chunk_tokens=16]", "fused[chunk_tokens=null]"}
    assert run["fused[chunk_tokens=16]"]["speedup"] is None
    chosen = launch(variants, "only=['fused[chunk_tokens=16]']", "dry_run=true")
    assert chosen.out.splitlines()[::2] == ["grpo_loss tiny: fused[chunk_tokens=16]"]


def test_state_steps_phases_and_memory(launch, tmp_path):
    note = tmp_path / "steps"
    run = launch(entry("Stateful", note=note, held_mib=64), only("eager", "Stateful"), FEW)
    assert re.fullmatch(r"S(rc){2}CS(rc){7}C", note.read_text())
    row = run["Stateful"]
    assert 0 < row["own_ms"] <= row["forward_ms"] <= row["median_ms"]
    assert row["extra_memory_gib"] - run["eager"]["extra_memory_gib"] == pytest.approx(1 / 16)


def test_a_call_past_the_budget_is_sampled_once_and_flagged(launch):
    fault = entry("bad", target="wrong", kind="zero")
    run = launch(fault, only("eager", "bad"), "measure.budget_s=1e-9")
    assert (run["eager"]["samples"], run["eager"]["ci_low_ms"]) == (1, None)
    assert {"few_samples", "single_call"} <= set(run["eager"]["flags"].split(","))
    assert (run["bad"]["status"], run["bad"]["median_ms"]) == ("wrong", None)


def test_a_long_launch_first_offers_a_quicker_one(launch, monkeypatch):
    monkeypatch.setattr("bench.run.output.progress.LONG_LAUNCH_S", 0)
    first, second, *_ = launch(only("eager"), FEW).out.splitlines()
    assert "the calls alone take" in first
    assert second == "Quicker: python launch.py workload=grpo_loss model=tiny measure=quick"


def test_auto_dtype_is_announced_where_bf16_is_slow(launch, monkeypatch):
    def no_bf16(query, gpu):
        return device_info(replace(query, dtype="fp32"), gpu)

    monkeypatch.setattr("bench.run.pool.local.device_info", no_bf16)
    run = launch(only("eager"), FEW, "dtype=auto")
    assert run["eager"]["dtype"] == "fp32"
    assert "dtype=auto is fp32 here" in run.out


def test_a_failed_write_stops_the_launch_in_one_line(launch, monkeypatch):
    def disk_full(folder, result):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("bench.run.output.store.save_result", disk_full)
    run = launch(only("eager"), FEW, "-m", "seq_len=8,16")
    (line,) = run.err.splitlines()
    assert (run.code, "No space left" in line, "[2/2]" in run.out) == (1, True, False)


def test_profile_writes_a_trace_and_the_top_kernels(launch):
    run = launch(only("eager"), FEW, "profile=true", "measure.cold_l2=true")
    (trace,) = run.folder.rglob("trace-eager.json")
    assert "aten::mm" in {
        event.get("name") for event in json.loads(trace.read_text())["traceEvents"]
    }
    eager = run.results()[0]["implementations"]["eager"]
    kernels = {kernel["name"]: kernel for kernel in eager["top_kernels"]}
    assert kernels["aten::mm"]["calls"] == 3
    assert sum(kernel["ms"] for kernel in kernels.values()) <= run["eager"]["kernel_ms"]
    assert "top kernels of eager" in run.out
    # The flush is in neither the trace nor the memory.
    assert '"aten::ones"' not in trace.read_text()
    assert run["eager"]["peak_memory_gib"] < 0.02


def test_own_preset_from_a_config_dir(launch, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/own.yaml").write_text("name: own\nhidden_size: 16\nvocab_size: 99\n")
    run = launch("model=own", "--config-dir", str(tmp_path), "seq_len=8", only("eager"), FEW)
    assert (run["eager"]["model"], run["eager"]["status"]) == ("own", "ok")


def test_dry_run_lists_and_writes_nothing(launch):
    run = launch("-m", "model=qwen3_4b,llama3_8b", "seed=range(2)", "dry_run=true", only("cce"))
    assert run.out.splitlines() == [
        line
        for model, gib in (("qwen3_4b", 1.5), ("llama3_8b", 2.0))
        for seed in (0, 1)
        for line in (f"grpo_loss {model} seed={seed}: cce", f"  memory: at least {gib} GiB in bf16")
    ]
    assert not run.folder.exists()


@pytest.mark.parametrize(
    ("overrides", "line"),
    [
        ("workload=generation model=opt_6_7b", "at least 28.7 GiB in fp16"),
        ("workload=rollout model=qwen2_5_1_5b workload.lengths=long_tail", "2.9 GiB in bf16"),
        ("workload=tp_qknorm hardware=multi_cpu", "MiB in bf16, for each rank of 2"),
    ],
)
def test_dry_run_shows_the_estimate_of_memory(launch, overrides, line):
    assert launch(*overrides.split(), "dry_run=true").out.endswith(f"{line}\n")


def test_a_renamed_private_function_of_torch_costs_only_its_column(launch, tmp_path, monkeypatch):
    (tmp_path / "renaming.py").write_text(
        "import torch._dynamo.utils\n"
        "from tests.planted import honest\n"
        "del torch._dynamo.utils.calculate_time_spent\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    own = "+workload.implementations.own={_target_:renaming.honest,_partial_:true}"
    (result,) = launch(own, only("own"), FEW).results()
    outcome = result["implementations"]["own"]
    assert (outcome["status"], outcome["compile_ms"]) == ("ok", None)
