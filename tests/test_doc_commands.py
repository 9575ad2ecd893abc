"""Every command in the README and the docs: planned as it is written, and run at tiny size."""

import re
import shlex
from pathlib import Path

import pytest

from bench import aggregate, calibrate, compare
from bench.run.plan import plan_points
from tests.doc_examples import example_file
from tests.language_models import save_checkpoint

PAGES = [path.read_text() for path in [Path("README.md"), *sorted(Path("docs").glob("*.md"))]]
LINES = [
    line.partition("  #")[0]
    for text in PAGES
    for block in re.findall(r"```sh\n(.*?)```", text, re.S)
    for line in re.sub(r"\\\n|\n +(?=\[)", " ", block).splitlines()
] + [line for text in PAGES for line in re.findall(r"`(python launch.py [^`]+)`", text)]
SYNOPSES = [line for line in LINES if " [-" in line]
EXAMPLES = [line for line in dict.fromkeys(LINES) if line not in SYNOPSES]
STORED = Path("examples").resolve()
COMMANDS = {"aggregate": aggregate, "calibrate": calibrate, "compare": compare}

# Later overrides win. Many commands shrink to the same point, and `resume` then runs it once.
SMALL = "resume=true measure=quick measure.samples=1 measure.warmup=0 measure.replicates=1"
ONE_NODE = "hardware.devices=null hardware.nnodes=1 hardware.rdzv_endpoint=null"
SMALL_CASES = {
    "grpo_loss": "hardware=cpu seq_len=4k batch_size=1 workload.implementations.liger.compiled=no",
    "rollout": "hardware=cpu only=graph workload.new_tokens=2",
    "generation": "hardware=cpu only=graph seq_len=4 batch_size=1",
    "grpo_step": "hardware=cpu only=rlsweep workload.num_prompts=1 workload.micro_batch=1 "
    "batch_size=2 workload.prompt_len=2 workload.new_tokens=2",
    "tp_qknorm": "hardware=multi_cpu hardware.world_size=2 only=three_step batch_size=1",
    "sequence_packing": "hardware=cpu_mesh hardware.mesh=[1,1] only=packed batch_size=1 "
    "model.num_hidden_layers=1 workload.lengths=my_lengths.csv",
}


def examples_of(program):
    return [shlex.split(line.partition(program)[2]) for line in EXAMPLES if program in line]


def shrunk(words, point):
    small = f"{SMALL} {ONE_NODE} hydra/launcher=basic {SMALL_CASES[point.workload.name]}".split()
    if point.workload.name == "grpo_loss":
        named = re.search(r"(?:implementations\.|only=)(\w+)", " ".join(words))
        small.append(f"only={named[1] if named else '[fused,liger]'}")
    if point.workload.name == "grpo_step":
        small.append("find_max=null")  # test_find_max.py searches over such a setting
    elif point.find_max:
        small += ["only=eager", "seq_len=16", "hardware.memory_limit_gib=0.001"]
    kept = [word for word in words if not word.startswith("hydra.launcher.")]
    return [*kept, *small, *["model=tiny"] * (point.model.id is None)]


def test_the_examples_run(launch, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_checkpoint("checkpoint")
    capsys.readouterr()  # its progress bar
    Path("examples").symlink_to(STORED)
    Path("my").mkdir()
    Path("my/night.yaml").write_text(example_file("sweeps.md", "```yaml"))
    Path("my_loss.py").write_text(example_file("usage.md", "# my_loss.py"))
    Path("my_lengths.csv").write_text("completion_tokens\n3\n9\n")

    measured = set()
    # test_docs.py runs those with a folder of their own as they are.
    for typed in (words for words in examples_of("python launch.py") if words[0] != "--config-dir"):
        typed = [re.sub(r"^model.id=.*", "model.id=checkpoint", word) for word in typed]
        plan = plan_points([word for word in typed if word != "-m"], "-m" in typed)
        parts = {planned.point.workload.name: planned for planned in plan}
        for planned in parts.values():
            run = launch(*shrunk(planned.overrides if len(parts) > 1 else typed, planned.point))
            assert (run.code, run.err) == (0, ""), typed
            measured |= {row["workload"] for row in run.rows if row["status"] == "ok"}
    assert measured == set(SMALL_CASES)

    for name in ("aggregate", "compare"):
        for words in examples_of(f"python -m bench.{name}"):
            assert COMMANDS[name].main(words) == 0, words
    assert all(name in Path("report.html").read_text() for name in SMALL_CASES)
    assert any(Path("plots").glob("*.svg"))

    for index, words in enumerate(examples_of("python -m bench.calibrate")):
        small = f"model=tiny hardware=cpu measure.samples=2 --runs 2 --output-dir noise{index}"
        calibrate.main([*words, *small.split()])
        assert len(list(Path(f"noise{index}").rglob("result.json"))) == 2


@pytest.mark.parametrize("name", COMMANDS)
def test_a_synopsis_has_only_real_flags(name):
    (synopsis,) = [line for line in SYNOPSES if f"bench.{name} " in line]
    real = COMMANDS[name]._parser().format_usage()
    assert [flag for flag in re.findall(r"--[\w-]+", synopsis) if f"[{flag} " not in real] == []
