import numpy as np
import pytest

from bench.core.errors import InputError
from bench.workloads.sequence_packing import lengths_file
from bench.workloads.sequence_packing.lengths import draw_lengths
from tests.packing import plan

LENGTHS = [512, 7, 1024]


@pytest.fixture
def read(tmp_path):
    def from_text(content, column=None, prompt_column=None):
        file = tmp_path / "lengths.csv"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return lengths_file.read_lengths(str(file), column, prompt_column, 1024, 100)

    return from_text


@pytest.mark.parametrize(
    "content",
    [
        "512\n7\n1024",
        "\ufeff512\r\n\r\n 7 \r\n1024\r\n\r\n",
        "512\r7\r1024\r",
        "512.0\n7.00\n1.024e3\n",
        "+512\n007\n1 024\n",
        "length\n512\n7\n1024\n",
        "Lengths of run 7\n\n512\n7\n1024\n",
        "Lengths, run 7\nlength\n512\n7\n1024\n",
        "# exported today\n512\n7\n1024\n",
        "512,,\n,,\n7,,\n1024,,\n",
        "id,length\n1,512\n2,7\n3,1024\n",
        "#,length\n1,512\n2,7\n3,1024\n",
        ",Completion Length\n0,512.0\n1,7.0\n2,1024.0\n",
        "Rollouts;;\n;;\nstep;reward;response_len\n1;0,5;512,0\n1;0,25;7,0\n2;1;1024,0\n",
        "Run,2026,\nstep,reward,tokens\n1,0.5,512\n1,0.2,7\n2,1,1024\n",
        "sep=;\nname;tokens\na;512\nb;7\nc;1024\n",
        "step\tcompletion_tokens\ttotal_tokens\n1\t512\t600\n1\t7\t90\n2\t1024\t1100\n",
        'completion,length\n"a, b; c\nd",512\n42,7\n"",1024\n',
        '"name","length"\n"a","512"\n"b","7"\n"c","1,024.00"\n',
        "length,note\n512\n7,short\n1024\n",
        "length,max_new_tokens,tokens_per_s\n512,1024,9\n7,1024,8\n1024,1024,9\n",
        "512,0\n7,0\n1024,0\n",
        "a,512\nb,7\nc,1024\n",
        "length\n512\n7\nlength\n1024\n",
        '{"length": 512}\n\n{"length": 7.0}\n{"length": "1024", "note": null}\n',
        '\ufeff{"id": 1, "usage": {"output_tokens": 512}}\n{"id": 2, "usage": {"output_tokens": 7}}'
        '\n{"id": 3, "usage": {"output_tokens": 1024.000}}',
        "[512, 7, 1024]",
        '// run 7\n{"length": 512}\n{"length": 7}\n{"length": 1024}\n',
        "```csv\nid,length\n1,512\n2,7\n3,1024\n```\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    clean = read("512\n7\n1024\n")
    found = read(content)
    assert (found.completions.tolist(), found.prompts, found.digest) == (
        LENGTHS,
        None,
        clean.digest,
    )


def test_prompt_lengths_and_chosen_columns(read):
    table = "prompt_tokens,completion_tokens,retries\n10,512,1\n20,7,2\n"
    assert read(table).prompts.tolist() == [10, 20]
    assert read(table, None, "none").prompts is None
    assert read(table, "Prompt Tokens").completions.tolist() == [10, 20]
    chosen = read("10,512\n20,7\n", "2", "1")
    assert (chosen.prompts.tolist(), chosen.completions.tolist()) == ([10, 20], [512, 7])
    assert read("prompt_id,length\n500,512\n").prompts is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("512\n\n-3\n", ":3: -3 is negative"),
        ("\u22123\n512\n", ":1: \u22123 is negative"),
        ("512\n0\n", ":2: 0 is no tokens"),
        ("length\n512\n1025\n", ":3: 1025 is beyond workload.response_limit=1024"),
        ("512\n1e999\n", ":2: 1e999 is beyond"),
        (
            "1025\n7\n3000\n",
            ":1: 1025 is beyond workload.response_limit=1024; raise that to the longest, 3000",
        ),
        ("prompt_len,length\n101,5\n", ":2: 101 is beyond workload.prompt_limit=100"),
        ("512\n7.5\n", ":2: 7.5 is not a whole number"),
        ("512\n1.024\n", ":2: 1.024 may or may not mean 1024"),
        ('a,512\nb,"1,000"\n', ":2: 1,000 may or may not mean 1000"),
        ("512\n7\n1,024\n", ":3: 1,024 may or may not mean 1024"),
        ("length\n1,024\n1,000\n", ":2: 1,024 may or may not mean 1024"),
        ("512\nNaN\n7\n", ":2: NaN is not a number"),
        ("NaN\n512\n7\n", ":1: NaN is not a number"),
        ("length\nn/a\n512\n7\n", ":2: n/a is not a number"),
        ("512\n#N/A\n7\n", ":2: #N/A is not a number"),
        ("id,length\n1,512\n2,\n", ":3: has no length"),
        ("id,length\n1,512\n2,1,024\n", ":3: has 3 values, and the lines above have 2"),
        ("name,length\na,512\nb,7\nTotal,519\n", ":4: is a summary (Total)"),
        ("1,512\n2,7\n", ":1: cannot tell which column has the lengths; set workload.lengths_col"),
        ("t\n\nold_len,new_len\n1,2\n", ":3: cannot tell which column"),
        ("prompt_tokens\n5\n", ":1: cannot tell which column"),
        ("prompt_tokens,total_tokens\n5,9\n", ":1: cannot tell which column"),
        ("step,reward\n1,1\n", ":1: cannot tell which column"),
        ('{"length": 5}\n{"length": 6\n', ":2: is not one whole JSON value"),
        ('{"length": 5}\n{"other": 6}\n', ":2: has no length"),
        ('{"length": 5}\n{"length": true}\n', ":2: True is not a number"),
        ('{"a":' * 100 + "1" + "}" * 100, ":1: is nested deeper than 32"),
        (",".join(["5"] * 2000), ":1: has more than 1000 columns"),
        ("length\n\n", ": holds no lengths"),
        ("", ": holds no lengths"),
        ("512\n".encode("utf-16"), ": is not UTF-8 text"),
    ],
)
def test_a_bad_file_gets_its_line_and_the_cause(read, content, message):
    with pytest.raises(InputError) as error:
        read(content)
    assert f"lengths.csv{message}" in str(error.value)


def test_an_unknown_column_and_a_huge_file(read, monkeypatch):
    with pytest.raises(InputError, match=r"has no column lenght .* did you mean length"):
        read("id,length\n1,5\n", "lenght")
    monkeypatch.setattr(lengths_file, "MAX_FILE_BYTES", 4)
    with pytest.raises(InputError, match="is over"):
        read("512\n7\n")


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
