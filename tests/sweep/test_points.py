"""Which points a sweep file and a command line make."""

import itertools
import time
from pathlib import Path

import pytest

from bench.run.plan import label_points, plan_points
from bench.run.plan.compose import compose_config, composing, to_point
from bench.sweep.file import named_sweeps

EXAMPLE = """\
description: Loss cost against context length
set: {workload: grpo_loss}
grid:                            # every combination
  model: [qwen3_4b, llama3_8b]
zip:                             # walked together
  seq_len: [4096, 8192, 32768]
  batch_size: [8, 4, 1]
exclude:
  - {model: llama3_8b, seq_len: 32768}
"""
POINTS = [
    ("qwen3_4b", 4096, 8), ("qwen3_4b", 8192, 4), ("qwen3_4b", 32768, 1),
    ("llama3_8b", 4096, 8), ("llama3_8b", 8192, 4),
]  # fmt: skip


@pytest.fixture
def points(tmp_path):
    def plan(text, *overrides, keys=("model", "seq_len", "batch_size")):
        file = tmp_path / "sweep.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        found = [one.point.identity() for one in plan_points([f"sweep={file}", *overrides], False)]
        return [tuple(identity[key] for key in keys) for identity in found]

    return plan


@pytest.mark.parametrize(
    "text",
    [
        EXAMPLE,
        EXAMPLE.encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("\n", "\r\n"),
        "# A title\n\n---\n" + EXAMPLE.replace("\n", "  \n\n"),
        EXAMPLE.replace("grid:", "Grid:"),
        *(EXAMPLE.replace("8192", size) for size in ("8_192", '"8192"', "8k", "8K", "8192.0")),
        EXAMPLE.replace("seq_len: 32768}", "seq_len: 32k}"),
        EXAMPLE.replace("[qwen3_4b, llama3_8b]", "qwen3_4b, llama3_8b, qwen3_4b"),
    ],
    ids=range(13),
)
def test_however_it_is_saved(points, text):
    assert points(text) == POINTS


@pytest.mark.parametrize(
    ("axis", "sizes"),
    [
        ("range(1k, 4k, 1k)", [1024, 2048, 3072]),
        ("choice(8, 16)", [8, 16]),
        ("sort(16, 8)", [8, 16]),
        ("8k,8192,8_192,1.5k", [8192, 1536]),
        ("[8k, '8192', 16]", [8192, 16]),
        ("64", [64]),
    ],
)
def test_an_axis_is_a_list_or_a_sweep_expression(points, axis, sizes):
    assert [size for _, size, _ in points(f"grid:\n  seq_len: {axis}\n")] == sizes


def test_a_glob_sweeps_a_group(points):
    found = points("grid:\n  model: glob(qwen2_5_*)\n")
    assert [model for model, *_ in found] == ["qwen2_5_1_5b", "qwen2_5_3b", "qwen2_5_7b"]


@pytest.mark.parametrize("size", ["8192", "8_192", '"8192"', "8k"])
def test_sizes_on_the_command_line(size):
    keys = ["seq_len", "model.vocab_size", "workload.implementations.trl_chunked.chunk"]
    (planned,) = plan_points([f"{key}={size}" for key in keys] + [f"output_dir={size}"], False)
    point = planned.point
    chunk = point.workload.implementations["trl_chunked"]["chunk"]
    assert (point.seq_len, point.model.vocab_size, chunk) == (8192, 8192, 8192)
    assert point.output_dir == size.strip('"')


def test_the_command_line_wins(points):
    assert points(EXAMPLE, "model=llama3_8b") == POINTS[3:]
    assert points(EXAMPLE, "model=tiny", "batch_size=2") == [
        ("tiny", size, 2) for size in (4096, 8192, 32768)
    ]
    assert points("set: {model: tiny, seq_len: 5}", "seed=1,2", keys=["seq_len", "seed"]) == [
        (5, 1),
        (5, 2),
    ]


def test_parts_share_what_stands_beside_them(points):
    text = """
set: {batch_size: 3}
parts:
  - {set: {model: tiny}, grid: {seq_len: [8, 16]}}
  - {set: {model: llama3_8b, batch_size: 1}}
  - {set: {model: tiny, seq_len: 8}}
"""
    assert points(text) == [("tiny", 8, 3), ("tiny", 16, 3), ("llama3_8b", 4096, 1)]


def test_an_exclusion_that_never_applies_warns(points, capsys):
    assert len(points(EXAMPLE.replace("seq_len: 32768}", "seq_len: 32000}"))) == 6
    assert "sweep.yaml:9: exclude: seq_len is never 32000" in capsys.readouterr().err


def test_the_current_folders_sweeps_hide_the_shipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(plan_points(["sweep=grpo_vocab"], False)) == 4
    (tmp_path / "sweeps").mkdir()
    (tmp_path / "sweeps/grpo_vocab.yml").write_text("grid: {seed: [1, 2]}")
    assert len(plan_points(["sweep=grpo_vocab"], False)) == 2


@pytest.mark.slow
def test_the_shipped_sweeps():
    plans = {name: plan_points([f"sweep={name}"], False) for name in named_sweeps()}
    assert {name: len(plan) for name, plan in plans.items()} == {
        "grpo_seq_len": 24, "grpo_vocab": 4, "grpo_chunks": 1, "grpo_liger_chunk": 1,
        "rollout_new_tokens": 5, "rollout_batch_size": 5, "generation_batch_size": 7,
        "generation_opt_family": 8, "tp_qknorm_tokens": 15,
        "packing_lengths": 2, "packing_tunix_learner": 1, "calibration": 13, "headline": 11,
        "check_grpo_loss": 23, "check_rollout": 12, "check_sequence_packing": 2,
        "rollout_engines": 8,
        "check_grpo_step": 5, "grpo_step_trainers": 3,
    }  # fmt: skip
    # A point that leaves out its baseline has no speedups.
    for name, plan in plans.items():
        for point in (planned.point for planned in plan):
            assert not point.only or point.workload.baseline in point.only, name


def test_a_label_has_only_what_tells_its_workloads_points_apart():
    plan = plan_points(["sweep=headline"], False)
    assert label_points([planned.point for planned in plan])[3:7] == [
        "grpo_loss qwen3_4b seq_len=32768",
        "rollout qwen2_5_1_5b",
        "generation opt_6_7b",
        "tp_qknorm minimax_m2 batch_size=1",
    ]


def test_quick_planning_agrees_with_hydra():
    overrides = [
        "model=tiny,qwen3_4b",
        "model.tiny=true,false",
        "seed=3,4",
        "workload.beta=0,1e-2",
        "workload.implementations.fused.chunk_tokens=${seed}",
        "dtype=Float32",
    ]
    plan = plan_points(overrides, True)
    assert len(plan) == 16
    with composing():
        for planned in plan:
            assert repr(planned.point) == repr(to_point(compose_config(planned.overrides)))


def test_a_file_runs_without_the_multirun_flag(desk):
    (desk.folder / "own.yaml").write_text("zip: {seq_len: [1k, 2k], seed: [5, 6]}")
    listed = desk.run("sweep=own.yaml", "dry_run=true").stdout
    points = [line for line in listed.splitlines() if not line.startswith("  ")]
    assert points == ["toy tiny seq_len=1024 seed=5: plain", "toy tiny seq_len=2048 seed=6: plain"]
    assert desk.run("sweep=own.yaml").returncode == 0
    assert desk.ran("seq_len") == [(1024, "plain", "ok"), (2048, "plain", "ok")]


def test_hydras_resolvers_give_one_value_for_a_launch(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("time.localtime", lambda *_: time.gmtime(next(ticks)))
    folder = "output_dir=${hydra:runtime.cwd}/${now:%S}"
    plan = plan_points([folder, "measure=quick,standard"], multirun=True)
    assert [found.point.output_dir for found in plan] == [plan[0].point.output_dir] * 2
    assert Path(plan[0].point.output_dir).parent == Path.cwd()


@pytest.mark.parametrize(
    "override", ["+hydra.sweeper.params.seed='1,2'", "+hydra.sweeper.params={seed:'1,2'}"]
)
def test_the_sweepers_params_can_be_typed(override):
    assert [found.point.seed for found in plan_points([override], multirun=True)] == [1, 2]


def test_paths_need_no_quotes_for_hydra(desk):
    folder = desk.folder / "Zoë's 扫描 (2) & more"
    folder.mkdir()
    (folder / "own.yaml").write_text("grid: {seed: [5, 6]}")
    assert desk.run(f"sweep={folder}/own.yaml", f"output_dir={folder}/a=b").returncode == 0
    assert len(list((folder / "a=b").rglob("result.json"))) == 2


@pytest.mark.parametrize("text", ["0.10", "1e3", "1_000", "007", "true"])
def test_a_text_that_looks_like_a_number_stays_as_typed(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(text).write_text(f"set: {{output_dir: {text}}}\ngrid: {{workload.prompt: [{text}, a]}}")
    for words in ([f"sweep={text}"], [f"output_dir={text}", f"workload.prompt={text}, a"]):
        plan = plan_points(["workload=rollout", "workload.temperature=0.10", *words], True)
        found = [(p.point.output_dir, p.point.workload.prompt) for p in plan]
        assert (found, plan[0].point.workload.temperature) == ([(text, text), (text, "a")], 0.1)
    with composing():
        assert compose_config(plan[0].overrides).output_dir == text
