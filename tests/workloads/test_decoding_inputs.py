"""Presets, real weights and prompts, from local files."""

import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from bench.core.errors import InputError
from bench.core.shape import Shape
from bench.run.plan import plan_points
from bench.workloads.decoding.calls import DecodingCalls
from bench.workloads.decoding.model import transformers_config
from tests.language_models import WORDS, logits_alone, make_model, save_checkpoint
from tests.planted import only

GENERATION = ["workload=generation", "seq_len=3", "batch_size=2", "dtype=fp32"]
# As their makers publish them.
PARAMETERS = {
    "qwen2_5_1_5b": 1_543_714_304,
    "qwen2_5_3b": 3_085_938_688,
    "qwen2_5_7b": 7_615_616_512,
    "qwen3_4b": 4_022_468_096,
    "llama3_8b": 8_030_261_248,
    "opt_125m": 125_239_296,
    "opt_350m": 331_196_416,
    "opt_1_3b": 1_315_758_080,
    "opt_2_7b": 2_651_596_800,
    "opt_6_7b": 6_658_473_984,
    "opt_13b": 12_853_473_280,
    "opt_30b": 29_974_540_288,
    "opt_66b": 65_719_701_504,
}


def point_of(*overrides):
    return plan_points(list(overrides), multirun=False)[0].point


@pytest.fixture
def checkpoint(tmp_path):
    save_checkpoint(folder := tmp_path / "checkpoint")
    return folder


def real(folder):
    return ["model=hf", f"model.id={folder}", "model.weights=pretrained"]


@pytest.mark.parametrize("preset", PARAMETERS)
def test_presets_have_their_models_parameters(preset):
    model = point_of("workload=generation", f"model={preset}").model
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(transformers_config(model))
    built.tie_weights()
    assert built.num_parameters() == PARAMETERS[preset]
    assert Shape.of(model).parameters == pytest.approx(PARAMETERS[preset], rel=0.015)


def test_defaults():
    rollout, generation = point_of("workload=rollout"), point_of("workload=generation")
    assert (rollout.model.name, rollout.batch_size) == ("qwen2_5_1_5b", 8)
    assert (rollout.workload.new_tokens, generation.workload.new_tokens) == (1024, 20)
    assert 90 <= rollout.workload.prompt_lengths(rollout)[0] <= 110
    assert (generation.model.name, generation.dtype) == ("opt_6_7b", "fp16")
    assert (generation.batch_size, generation.seq_len) == (32, 1024)


def test_a_steps_floor_reads_the_weights_and_the_cache_once():
    point = point_of("workload=generation")
    decode = point.workload.work(point).phases["decode"]
    weights, cached_token = 2 * PARAMETERS["opt_6_7b"], 2 * 32 * 4096 * 2
    assert decode.steps == 19
    assert decode.bytes_moved / 19 == pytest.approx(weights + 32 * 1034 * cached_token, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("mixtral", {"num_local_experts": 6}),
        ("qwen3_moe", {"num_experts": 6, "moe_intermediate_size": 40, "head_dim": 12}),
    ],
)
def test_all_experts_are_held_and_the_chosen_ones_are_read(tmp_path, family, fields):
    model = make_model(family, num_experts_per_tok=2, tie_word_embeddings=True, **fields)
    model.config.save_pretrained(tmp_path)
    usual = [*GENERATION, "model=hf", f"model.id={tmp_path}", "workload.new_tokens=1"]
    point = point_of(*usual)
    work, cache = point.workload.work(point), 4 * 6 * 2 * 2 * 2 * 12
    matrices = {name: p.nbytes for name, p in model.named_parameters() if p.dim() > 1}
    experts = sum(size for name, size in matrices.items() if ".experts." in name)
    assert work.bytes_resident == sum(matrices.values()) + cache
    assert work.bytes_moved == sum(matrices.values()) - experts * 4 / 6 + cache
    with pytest.raises(InputError, match=r"model\.num_experts: this workload takes experts only"):
        point_of(*usual, "model.num_experts=4")


def test_the_seed_decides_the_weights_and_the_prompts():
    points = (point_of("workload=generation", "model=tiny", f"seed={seed}") for seed in (3, 3, 4))
    first, again, other = (DecodingCalls(point, "cpu") for point in points)
    for read in (lambda calls: calls.prompts, lambda calls: calls.model.lm_head.weight):
        assert torch.equal(read(first), read(again))
        assert not torch.equal(read(first), read(other))


def test_real_weights_write_their_own_text(launch, checkpoint):
    settings = ["workload.prompt=w5 w6", "workload.new_tokens=3", "workload.show_text=true"]
    usual = ["workload=rollout", "dtype=fp32", only("hf", "graph"), "measure.samples=1"]
    run = launch(*usual, *real(checkpoint), *settings)
    model, ids = make_model("llama"), torch.tensor([[9, 5, 6, 8]])
    for _ in range(3):
        logits = logits_alone(model, ids, torch.ones_like(ids), ids[:, :1])
        ids = torch.cat([ids, logits.argmax(2)], 1)
    text = " ".join(WORDS[token] for token in ids[0, 4:])
    assert run.code == 0
    assert run.results()[0]["implementations"]["graph"]["texts"] == [text] * 8
    assert run.out.count(text) == 2
    assert "model.weights=pretrained" in run.out


@pytest.mark.parametrize(
    "content", [b"w1 w2 w3\nw4 w5 w6\n", b"\xef\xbb\xbfw1 w2 w3\r\n\r\nw4 w5 w6 w7"]
)
def test_windows_of_a_text_file(checkpoint, tmp_path, content):
    (tmp_path / "a b.txt").write_bytes(content)
    point = point_of(*GENERATION, *real(checkpoint), f"workload.prompts={tmp_path}/a b.txt")
    assert DecodingCalls(point, "cpu").prompts.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_an_edited_prompts_file_is_another_point(tmp_path):
    file, found = tmp_path / "text", []
    for content in ("one two three", "one two three four", "one two three"):
        file.write_text(content)
        point = point_of(*GENERATION, "model=tiny", f"workload.prompts={file}")
        found.append((point.identity(), point.workload.prompt_rows(point)))
    assert found[0] == found[2]
    assert found[0][0] != found[1][0] and found[0][1] != found[1][1]


def test_windows_of_wikitexts_test_split(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "wikitext"
    folder.mkdir()
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: wikitext-2-raw-v1\n  data_files:\n"
        "  - {split: train, path: train.parquet}\n  - {split: test, path: test.parquet}\n---\n"
    )
    pd.DataFrame({"text": ["w7 w7 w7 w7\n"]}).to_parquet(folder / "train.parquet")
    pd.DataFrame({"text": ["w1 w2\n", "", "w3 w4\n"]}).to_parquet(folder / "test.parquet")
    source = ["workload.prompts=wikitext", f"workload.dataset={folder}"]
    point = point_of(*GENERATION, *real(checkpoint), *source)
    assert DecodingCalls(point, "cpu").prompts.tolist() == [[1, 2, 3], [2, 3, 4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is no file, nor random or wikitext"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"two words", "is too short, with 2 tokens for seq_len=3"),
        ("one two three".encode("utf-16"), "is not UTF-8"),
        (b"word " * 300, "is over"),
    ],
)
def test_unusable_prompt_files(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr("bench.workloads.decoding.text.MAX_FILE_BYTES", 1000)
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(InputError, match=f"workload.prompts={tmp_path}/text: {message}"):
        point_of(*GENERATION, "model=tiny", f"workload.prompts={tmp_path}/text")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=opt_125m seq_len=2029", "prompt of 2029 tokens, that is beyond the 2048 positions"),
        ("workload.new_tokens=0", "workload.new_tokens=0"),
        ("workload.temperature=-1", "workload.temperature=-1"),
        ("workload.temperature=1 workload.top_p=1.5", "workload.top_p=1.5"),
        ("workload.top_k=5", "needs a workload.temperature above 0"),
        ("workload.show_text=true", "needs model.weights=pretrained"),
        ("model.weights=real", "model.weights=real"),
        ("model=tiny model.weights=pretrained", "tiny has none; add model.id="),
        ("model=tiny model.model_type=gpt2", "for another, use model=hf"),
        ("model=tiny model.num_key_value_heads=3", "must divide 4"),
        ("model=tiny model.hidden_size=66", "must divide 66"),
        ("model=tiny model.num_hidden_layers=20000", "must be at most 10000"),
        ("model.weights=pretrained model.id=/no/such", "model.id=/no/such: no such folder"),
    ],
)
def test_bad_settings(overrides, message):
    with pytest.raises(InputError, match=message):
        point_of("workload=generation", *overrides.split())


def test_the_loss_workload_does_not_pretend_to_load_weights():
    with pytest.raises(InputError, match="grpo_loss takes only the model's shapes"):
        point_of("workload=grpo_loss", "model.weights=pretrained")


def test_weights_of_another_shape_than_the_presets_are_refused(checkpoint):
    with pytest.raises(InputError, match="has layers=2, and the point 32"):
        point_of(*GENERATION, "model.weights=pretrained", f"model.id={checkpoint}")


@pytest.mark.parametrize(
    ("pattern", "message"), [("*.safetensors", "holds no weights"), ("tokenizer*", "tokenizer")]
)
@pytest.mark.parametrize("family", ["llama", "qwen2", "opt"])
def test_missing_files_are_named_before_anything_runs(checkpoint, family, pattern, message):
    make_model(family).save_pretrained(checkpoint)
    for file in checkpoint.glob(pattern):
        file.unlink()
    with pytest.raises(InputError, match=f"model.id={checkpoint}: .*{message}"):
        point_of(*GENERATION, *real(checkpoint))


def test_damaged_weights_are_never_made_up(launch, checkpoint, tmp_path):
    cut = shutil.copytree(checkpoint, tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:5000])
    tensors = load_file(checkpoint / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, checkpoint / "model.safetensors")
    run = launch(*GENERATION, *real(f"{checkpoint},{cut.parent}"), only("hf"), "-m")
    assert (run.code, [row["status"] for row in run.rows]) == (1, ["error"] * 2)
    assert "its weights lack model.norm.weight" in run.rows[0]["reason"]
    assert "its weights do not load" in run.rows[1]["reason"]
    assert "Traceback" not in run.out + run.err


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"'Is \${}^{14}C$ stable, or \boxed{not}?'", r"Is ${}^{14}C$ stable, or \boxed{not}?"),
        (r"'a \\\${b} \${c}'", r"a \${b} ${c}"),
    ],
)
def test_a_prompt_stays_text_alone_and_in_a_sweep(typed, meant):
    for values in (typed, f"first,{typed}"):
        plan = plan_points(["workload=rollout", f"workload.prompt={values}"], multirun=True)
        assert plan[-1].point.workload.prompt == meant
