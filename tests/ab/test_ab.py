"""`rlsweep ab`, on the toy workload in a repository of its own."""

import json
import os
import subprocess
import sys
import venv
from itertools import groupby

import pytest

from bench.run.pool.neighbours import announcing_use
from tests.launching import ROOT

TOY = ["--config-dir", "toy", "workload=toy", "measure.samples=5", "measure.warmup=0"]
MINE = ["+workload.implementations.mine={_target_:mine.double,_partial_:true}", "only=mine"]
SOURCE = """
import os, time

def double(value, point):
    with open(os.environ["NOTES"], "a") as notes:
        print({seconds}, os.getpid(), file=notes)
    time.sleep({seconds})
    return {factor} * value
"""
HOG = """
import fcntl, os, time

class Double:
    def setup(self):
        self.lock = open(os.environ["NOTES"], "a")
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MemoryError("the other side has it all") from None

    def close(self):
        self.lock.close()

    def __call__(self, value, point):
        time.sleep({seconds})
        return 2 * value
"""


@pytest.fixture
def project(desk):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
        return subprocess.check_output(command, cwd=desk.folder, text=True)

    def write(seconds, factor=2, source=SOURCE, name="mine.py"):
        (desk.folder / name).parent.mkdir(exist_ok=True)
        (desk.folder / name).write_text(source.format(seconds=seconds, factor=factor))

    def commit():
        git("add", "--all")
        git("commit", "--quiet", "--message", "A version")

    def ab(*arguments, **environment):
        notes = str(desk.folder / "notes")
        return desk.run("ab", *arguments, *TOY, usual=(), NOTES=notes, **environment)

    git("init", "--quiet", "--initial-branch", "main")
    (desk.folder / ".gitignore").write_text("outputs\nnotes\nenv\n")
    desk.git, desk.write, desk.commit, desk.ab = git, write, commit, ab
    return desk


def test_a_slowdown_is_found_in_turns_and_each_side_ran_its_own_code(project):
    project.write(0.01)
    project.commit()
    project.write(0.03)
    before = project.git("status", "--porcelain", "--ignored"), project.git("reflog", "--all")
    done = project.ab("main", ".", *MINE, "--format", "json")
    (row,) = json.loads(done.stdout)
    assert (done.returncode, row["verdict"], "code" in row["changes"]) == (1, "slower", True)
    assert 3 <= row["old_runs"] == row["new_runs"] < 20
    assert "another launch" not in done.stderr
    status = project.git("status", "--porcelain", "--ignored").replace(
        "!! notes\n!! outputs/\n", ""
    )
    assert (status, project.git("reflog", "--all")) == before

    sides = {result["provenance"]["ab"]["side"]: result for result in project.results()}
    assert sides["old"]["provenance"]["ab"]["commit"] == project.git("rev-parse", "HEAD").strip()
    digests = {result["implementations"]["mine"]["sources"]["mine.py"] for result in sides.values()}
    assert len(digests) == 2
    calls = (project.folder / "notes").read_text().splitlines()
    assert len({*calls}) == 2 * row["old_runs"]  # Every pair has fresh processes.
    assert len([*groupby(calls)]) >= 6 * row["old_runs"]  # They take turns sample by sample.

    (folder,) = (project.folder / "outputs").iterdir()
    again = project.run("compare", folder / "old", folder / "new", "--format", "json", usual=())
    assert (again.returncode, again.stdout) == (1, done.stdout)
    project.await_no_process()


def test_the_budget_ends_it_undecided_and_the_same_code_is_pointed_out(project):
    project.write(0.001)
    project.commit()
    with announcing_use(["GPU-0"]):
        done = project.ab("HEAD", "main", *MINE, "--budget", "0", "--fail-undecided")
    assert f"another launch (process {os.getpid()}) is using GPU-0" in done.stderr
    assert (done.returncode, len(project.results())) == (1, 2)
    assert "Could not tell" in done.stdout and "a larger --budget" in done.stdout
    assert "ran the same code" in done.stderr


def test_a_package_on_the_path_comes_from_the_revision_and_a_wrong_answer_broke(project):
    project.write(0, name="src/mine.py")
    project.commit()
    project.write(0, factor=3, name="src/mine.py")
    path = f"{project.folder / 'src'}:{ROOT}"
    done = project.ab("main", ".", *MINE, "--format", "json", PYTHONPATH=path)
    assert (done.returncode, json.loads(done.stdout)[0]["verdict"]) == (1, "broke")


def test_a_side_that_reaches_into_the_working_tree_is_refused(project):
    project.write(0, name="src/real.py")
    reach = f"import sys; sys.path.append('{project.folder}/src'); from real import double"
    project.write(0, source=reach)
    project.commit()
    done = project.ab("main", ".", *MINE)
    assert done.returncode == 2 and "src/real.py, which is not this side's own" in done.stderr


def test_processes_alternate_where_both_do_not_fit(project):
    project.write(0.1, source=HOG)
    project.commit()
    project.write(0.02, source=HOG)
    hog = "+workload.implementations.mine={_target_:mine.Double}"
    done = project.ab("main", ".", hog, "only=mine", "--format", "json")
    assert (done.returncode, json.loads(done.stdout)[0]["verdict"]) == (0, "faster")
    assert "alternate" in done.stderr


def test_a_side_can_be_another_environments_python(project):
    venv.create(environment := project.folder / "env")
    (site,) = environment.glob("lib/*/site-packages")
    libraries = [entry for entry in sys.path if entry.endswith("site-packages")]
    (site / "libraries.pth").write_text("\n".join(libraries))
    (site / "mine.py").write_text(SOURCE.format(seconds=0.03, factor=2))
    project.write(0.01)
    done = project.ab(".", "env/bin/python", *MINE, "--budget", "0", "--format", "json")
    assert done.returncode == 0, done.stderr
    pythons = {result["provenance"]["ab"]["python"] for result in project.results()}
    assert pythons == {sys.executable, str(environment / "bin/python")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere .", "nowhere: is neither a git revision, a folder nor a Python"),
        ("main . seq_len=long", "OLD (main): seq_len"),
        ("main . find_max=seq_len", "find_max: ab cannot use it"),
        ("main . --budget=-1", "--budget=-1"),
    ],
)
def test_bad_input_is_one_line(project, arguments, message):
    project.commit()
    done = project.ab(*arguments.split())
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (2, True)
