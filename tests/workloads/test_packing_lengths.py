import numpy as np
import pytest

from bench.core.errors import InputError
from bench.workloads.lengths.draw import draw_lengths
from tests.packing import plan


def test_a_step_has_the_mix_of_its_file_and_an_edit_makes_another_point(tmp_path):
    file = tmp_path / "lengths.txt"
    file.write_text("5\n" * 300 + "40\n" * 100)
    point = plan(f"workload.lengths={file}").point
    assert sorted(point.workload.step_lengths(point).completions) == [5] * 12 + [40] * 4
    before = point.identity()
    file.write_text("5\n")
    assert point.identity() != before


def test_the_named_distributions():
    varied = draw_lengths("high_variance", 50_000, 8, 1024, 0).completions
    short, long = varied[varied <= 128], varied[varied > 128]
    assert (len(short), short.min(), short.max(), long.min(), long.max()) == (
        40_000,
        16,
        128,
        512,
        921,
    )
    even = draw_lengths("random", 50_000, 8, 1024, 0).completions
    assert np.array_equal(np.unique(even), np.arange(512, 1025))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["workload.pack_tokens=16"], "workload.pack_tokens=16: a sequence has 4"),
        (["workload.lengths=high"], "workload.lengths=high: is no file, nor high_variance"),
        (["workload.lengths_column=a"], "workload.lengths_column: is for a file"),
        (["workload.generations=1"], "workload.generations=1: must be"),
        (["workload.prompt_len=17"], "workload.prompt_len=17: must be"),
        (["workload.flash_attention=true"], "needs hardware=tpu_mesh"),
        (["workload.flash_attention=true", "hardware=tpu_mesh"], "workload.flash_block=512: must"),
        (["dtype=fp16"], "dtype=fp16: Tunix's attention mask overflows"),
        (["seq_len=8"], "seq_len=8: workload sequence_packing does not use it"),
        (["batch_size=1000000"], "more than 131072 sequences"),
        (["model=llama3_8b"], "model=llama3_8b: is of type llama"),
        (["model.num_experts=4"], "needs model.model_type=qwen3_moe"),
        (["model=qwen3_32b", "model.weights=pretrained"], "add model.id= with their folder"),
        (["hardware.mesh=[4]"], "hardware.mesh=[4]: must be the sizes of fsdp and tp"),
        (["hardware.mesh=[]"], "must be the sizes of fsdp and tp"),
        (["hardware.mesh=[-1,1]"], "sizes must be at least 1"),
        (["hardware.mesh=[4000,1]"], "a mesh has at most"),
        (["hardware.nnodes=3"], "does not divide among hardware.nnodes=3"),
        (["hardware.world_size=2"], "hardware.world_size: hardware=cpu_mesh is one process on"),
        (["hardware=auto", "hardware.mesh=[2,2]"], "hardware.mesh: hardware=auto has none"),
        (["hardware=gpu_mesh", "hardware.devices=[0]"], "choose the GPUs with CUDA_VISIBLE"),
        (["hardware=multi_gpu"], "runs on a mesh, not as ranks; use hardware=gpu_mesh"),
        (["workload=grpo_loss"], "workload grpo_loss does not run on a mesh"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(overrides, message):
    with pytest.raises(InputError) as error:
        plan(*overrides)
    assert message in str(error.value)


def test_a_dry_run_says_what_each_layout_wastes(tmp_path):
    (tmp_path / "lengths").write_text("\n".join(map(str, [1, 1, 2, 6, 11, 16, 21, 26])))
    point = plan(
        f"workload.lengths={tmp_path / 'lengths'}", "batch_size=1", "workload.generations=8"
    ).point
    # With prompts of 4: 116 tokens, in 512 positions of rows, 118 of buckets or 120 of packs.
    line = "real tokens: about 23% of padded rows, 98% of 6 buckets, 97% of 2 packs"
    assert line in point.workload.preview(point)
