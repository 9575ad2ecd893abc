import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from bench import aggregate
from bench.report.glossary import FLAG_MEANINGS
from bench.run.plan import plan_points
from tests.doc_examples import example_file
from tests.language_models import make_model
from tests.trl.training import make_tokenizer

PAGES = [Path("README.md"), Path("CONTRIBUTING.md"), *Path("docs").glob("*.md")]


def write_example(page, folder):
    """Returns the arguments that run it."""
    text = Path(page).read_text()
    for name, content in re.findall(r"# (my_bench/\S+)\n(.*?)```", text, re.S):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return re.search(r"python launch.py (--config-dir .*)", text)[1].split()


def test_the_example_of_an_own_loss_runs(launch, tmp_path, monkeypatch):
    page = Path("docs/usage.md").read_text()
    (tmp_path / "my_loss.py").write_text(example_file("usage.md", "# my_loss.py"))
    override = re.search(r"'(\+workload.implementations.mine=.*)'", page)[1]
    monkeypatch.chdir(tmp_path)
    run = launch(override, "only=[eager,mine]", "measure.samples=2")
    assert (run.code, run["mine"]["status"]) == (0, "ok")


def test_the_example_of_an_own_workload_runs_and_catches_a_fault(launch, tmp_path, monkeypatch):
    command = write_example("docs/own_workload.md", tmp_path)
    (tmp_path / "faults.py").write_text(
        "import norms\n"
        "def no_gain(x, gain): return norms.plain(x, 1)\n"
        "def in_place(x, gain): return x.copy_(norms.plain(x, gain))\n"
        "def cached(x, gain, seen={}): return seen.setdefault(0, norms.plain(x, gain))\n"
    )
    faults = ["no_gain", "in_place", "cached"]
    entries = [
        f"+workload.implementations.{n}={{_target_:faults.{n},_partial_:true}}" for n in faults
    ]
    monkeypatch.chdir(tmp_path)
    run = launch(*command, *entries)
    statuses = {"plain": "ok", "builtin": "ok"} | dict.fromkeys(faults, "wrong")
    assert {(r["workload.scale"], r["implementation"], r["status"]) for r in run.rows} == {
        (scale, *row) for scale in (1, 100) for row in statuses.items()
    }


def test_the_example_of_a_distributed_workload_runs_and_catches_a_fault(
    launch, tmp_path, monkeypatch
):
    command = write_example("docs/ranks.md", tmp_path)
    (tmp_path / "lonely.py").write_text("def half(x, weight): return x[:, :32] @ weight[:32]")
    monkeypatch.chdir(tmp_path)
    run = launch(*command, "+workload.implementations.half={_target_:lonely.half,_partial_:true}")
    assert (run["all_reduce"]["status"], run["all_reduce"]["hardware.world_size"]) == ("ok", 2)
    assert run["half"]["reason"].startswith("all ranks: output errs")


def test_the_example_of_a_sweep_file_makes_its_points(tmp_path):
    file = tmp_path / "example.yaml"
    file.write_text(example_file("sweeps.md", "```yaml"))
    assert len(plan_points([f"sweep={file}"], multirun=False)) == 10


def test_the_example_of_an_own_decoder_runs(launch, tmp_path, monkeypatch):
    (tmp_path / "my_decoder.py").write_text(example_file("decoding.md", "# my_decoder.py"))
    monkeypatch.chdir(tmp_path)
    entry = "+workload.implementations.mine={_target_:my_decoder.Greedy}"
    run = launch("workload=generation", "workload.ragged=true", entry, "only=mine")
    assert (run.code, run["mine"]["status"]) == (0, "ok")


@pytest.mark.parametrize(
    ("name", "page"),
    [
        ("grpo_loss", "grpo_loss"),
        ("rollout", "decoding"),
        ("generation", "decoding"),
        ("grpo_step", "grpo_step"),
        ("tp_qknorm", "tp_qknorm"),
        ("sequence_packing", "sequence_packing"),
        ("calibration", "calibration"),
    ],
)
def test_every_setting_implementation_and_flag_is_documented(name, page):
    workload = plan_points([f"workload={name}"], multirun=False)[0].point.workload
    pages = Path(f"docs/{page}.md").read_text() + Path("docs/results.md").read_text()
    names = [*workload.settings(), *workload.implementations, *FLAG_MEANINGS]
    names += [column for table in workload.tables for column in table]
    assert [name for name in names if f"`{name}`" not in pages] == []


@pytest.mark.slow
def test_the_example_of_measure_runs(tmp_path):
    (tmp_path / "norms.py").write_text(example_file("measure.md", "# norms.py"))
    out = subprocess.check_output([sys.executable, "norms.py"], cwd=tmp_path, text=True)
    assert out.count(" ok ") == 4


@pytest.fixture
def checkpoint(tmp_path):
    for part in (make_tokenizer(), make_model("llama")):
        part.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.slow
def test_the_readmes_snippets_run(checkpoint, tmp_path, monkeypatch):
    measuring, training = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    Path("measuring.py").write_text(measuring)
    assert subprocess.check_output([sys.executable, "measuring.py"], text=True).count(" ok ") == 4
    exec(training.replace("HuggingFaceTB/SmolLM2-135M-Instruct", checkpoint), names := {})
    assert (names["trainer"].state.global_step, names["trainer"].fallbacks) == (2, {})


def test_the_example_of_an_own_loop_trains_on_a_varied_group(checkpoint, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["own_loop.py", checkpoint])
    names = runpy.run_path("examples/own_loop.py")
    assert len(names["drawn"].tokens.unique(dim=0)) > 1
    assert not names["model"].lm_head.weight.float().cpu().equal(make_model("llama").lm_head.weight)


def test_the_tutorial_gives_the_outputs_that_it_shows(launch, tmp_path, monkeypatch):
    blocks = re.findall(r"```(\w+)\n(.*?)\n(.*?)```", Path("docs/tutorial.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    codes = []
    for language, first_line, rest in blocks:
        words = first_line.split()
        if language != "console":
            Path(words[1]).write_text(rest)
        elif words[2] == "aggregate":
            assert aggregate.main(words[3:]) == 0 and "mine" in Path("report.html").read_text()
        else:
            if codes[-1:] == [1]:
                Path("my_loss.py").write_text(Path("my_loss.py").read_text().replace("mean", "sum"))
            run = launch(*words[2:], "measure.samples=2")
            codes.append(run.code)
            rows = re.findall(r"^. (\w+):? +(ok|wrong)", rest, re.M)
            assert all(re.search(rf"\b{name} +{status}", run.out) for name, status in rows), run.out
            sentences = re.findall(r"^(Running .*|mine is right.*:|.*: eager.*)", rest, re.M)
            assert (rows or sentences) and all(sentence in run.out for sentence in sentences)
    assert codes == [0, 0, 1, 0]


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    def anchors(page):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        headings = re.findall(r"^#+ (.*)", prose, re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, anchor)
    assert [page for page in PAGES[1:] if f"({page})" not in PAGES[0].read_text()] == []
