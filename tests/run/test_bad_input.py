import pytest
import torch

MINE = "workload.implementations.mine"
CASES = [
    ("seq_lem=8", "seq_lem: unknown key; did you mean seq_len?"),
    ("+seq_lem=8", "seq_lem: unknown key; did you mean seq_len?"),
    ("modle=tiny", "did you mean model?"),
    ("beta=0.1", "did you mean workload.beta?"),
    ("workload.temprature=1", "did you mean workload.temperature?"),
    ("+workload.temprature=1", "did you mean workload.temperature?"),
    ("measure.sampels=3", "did you mean measure.samples?"),
    ("+model.hiden_size=3", "did you mean model.hidden_size?"),
    ("workload.implementations.fussed.chunk_tokens=8", "workload.implementations.fused"),
    ("model=qwen3_4", "model=qwen3_4: unknown option; did you mean qwen3_4b?"),
    ("model=Qwen3_4B", "did you mean qwen3_4b?"),
    ("workload=grpo", "did you mean grpo_loss or grpo_step?"),
    ("hardware=gpu", "single_gpu"),
    ("measure=fast", "choose from quick, standard, thorough"),
    ("workload.loss_type=dpao", "did you mean dapo?"),
    ("dtype=bf61", "did you mean bf16?"),
    ("seq_len=0", "seq_len=0: must be"),
    ("seq_len=-4", "seq_len=-4: must be"),
    ("seq_len=", "seq_len=: has no value"),
    ("seq_len", "seq_len: has no value"),
    ("seq_len=null", "needs a value"),
    ("seq_len=1.5", "seq_len=1.5"),
    ("seq_len=long", "seq_len=long"),
    ("seq_len=[8,16]", "seq_len"),
    ("seq_len=8,16", "add -m"),
    ("-m seq_len=8,0", "seq_len=0"),
    ("-m seq_len=8,", "cannot be parsed"),
    ("-m seq_len=range(1,1000000000000)", "more than 100000 points"),
    ("-m seq_len=range(1,1000) seed=range(1000)", "more than 100000 points"),
    ("-m seq_len=interval(1,2)", "not a finite set"),
    ("-m output_dir=a,b", "cannot be swept"),
    ("seq_len=${nothing}", "seq_len"),
    ("only=[eager,fuzed]", "no implementation is named fuzed; did you mean fused?"),
    ("only=[]", "no implementation is chosen"),
    ("only=" + "[" * 500 + "]" * 500, "nested deeper"),
    ("timeout_s=0", "timeout_s=0"),
    ("measure.samples=0", "measure.samples=0"),
    ("workload.temperature=nan", "workload.temperature=nan"),
    ("workload.prompt_fraction=1", "masks every token"),
    ("workload.zero_advantage_fraction=1", "no gradient"),
    ("workload.axes=[seq_len,batch_size,dtype]", "seed=0: workload grpo_loss does not use it"),
    ("workload=[grpo_loss,x]", "workload"),
    ("workload.backend=os", "is not a backend"),
    ("workload.baseline=eagre", "did you mean eager?"),
    ("workload._target_=a.b", "No module named 'a'"),
    ("~model", "model"),
    (f"{MINE}={{_target_:a.b}}", "put + before it"),
    (f"+{MINE}={{_target_:no_such_module.loss}}", "no module no_such_module"),
    (f"+{MINE}={{target:a.b}}", "needs a _target_"),
    ("+workload.implementations.fused.variants={chunk_tokens:8}", "must be a list"),
    ("hydra.run.dir=elsewhere", "use output_dir"),
    ("sweep=grpo_seqlen", "did you mean grpo_seq_len?"),
    ("sweep=./nowhere.yaml", "nowhere.yaml: cannot be read"),
    ("sweep=grpo_vocab,grpo_chunks", "give one file"),
    ("find_max=seqlen", "did you mean seq_len?"),
    ("hardware.memory_limit_gib=0", "hardware.memory_limit_gib=0"),
    ("hardware.devices=[0]", "hardware=cpu has none"),
    ("hardware=auto hardware.devices=[0,0]", "names a GPU twice"),
    ("hardware=auto hardware.devices=[-1]", "must list GPUs by index"),
    ("hydra/launcher=submitit_local", "use hardware.devices"),
    ("model=hf", "needs a hub name or a folder"),
    ("model.id=team/model", "needs model=hf"),
    ("--multirn", "did you mean --multirun?"),
    ("--config-dir nowhere", "no such folder"),
    ("-m --cfg job", "give only one"),
    ("--cfg job seq_lem=8", "did you mean seq_len?"),
    ("--cfg jobs", "invalid choice"),
    pytest.param(
        "hardware=single_gpu",
        "finds no CUDA GPU; use hardware=cpu",
        marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
    ),
]


def assert_refused(run, message):
    assert (run.code, run.out) == (2, "")
    (line,) = run.err.splitlines()
    assert message in line
    assert not any(run.folder.glob("*"))


@pytest.mark.parametrize(("arguments", "message"), CASES, ids=lambda text: text[:40])
def test_one_line_and_exit_two(launch, caplog, arguments, message):
    assert_refused(launch(*arguments.split()), message)
    assert not caplog.text


@pytest.mark.parametrize("inside", ["", "/below"])
def test_unwritable_output_folder(launch, tmp_path, inside):
    (tmp_path / "file").write_text("kept")
    assert_refused(launch(f"output_dir={tmp_path}/file{inside}"), "cannot be written")
    assert (tmp_path / "file").read_text() == "kept"


def test_broken_preset_names_its_file(launch, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/own.yaml").write_text("name: [own\n")
    assert_refused(launch("model=own", "--config-dir", str(tmp_path)), "own.yaml")
