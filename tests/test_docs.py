import re
from pathlib import Path

from bench.report.display import FLAG_MEANINGS
from bench.run.plan import plan_points


def test_the_example_of_an_own_loss_runs(launch, tmp_path, monkeypatch):
    page = Path("docs/usage.md").read_text()
    (tmp_path / "my_loss.py").write_text(re.search(r"# my_loss.py\n(.*?)```", page, re.S)[1])
    override = re.search(r"'(\+workload.implementations.mine=.*)'", page)[1]
    monkeypatch.chdir(tmp_path)
    run = launch(override, "only=[eager,mine]", "measure.samples=2")
    assert (run.code, run["mine"]["status"]) == (0, "ok")


def test_every_setting_implementation_and_flag_is_documented():
    workload = plan_points([], multirun=False)[0].point.workload
    pages = Path("docs/grpo_loss.md").read_text() + Path("docs/results.md").read_text()
    names = [*workload.settings(), *workload.implementations, *FLAG_MEANINGS]
    assert [name for name in names if f"`{name}`" not in pages] == []
