import json
import os
import subprocess
import sys

import pytest

import rlsweep

pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder)
    (wheel,) = folder.glob("*.whl")
    install = ["install", "--no-deps", "--no-index", "--target", folder / "site-packages", wheel]
    run(sys.executable, "-m", "pip", *install)
    return folder / "site-packages"


@pytest.fixture
def outside(site, tmp_path):
    return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}


def test_the_commands_work_beside_a_users_bench_script(site, outside, tmp_path):
    command = site / "bin/rlsweep"
    code = "import bench.run.plan.compose as c; print(c.CONF_DIR)"
    assert run(sys.executable, "-c", code, **outside).strip() == str(site / "bench/conf")
    (tmp_path / "bench.py").write_text("raise SystemExit('a script of the same name')")
    assert run(command, "--version", **outside) == f"rlsweep {rlsweep.__version__}\n"
    assert "rlsweep aggregate outputs/" in run(command, "--help", **outside)
    assert run(command, "calibrate", "--help", **outside).startswith("usage: rlsweep calibrate")
    assert run(command, "sweep=grpo_vocab", "dry_run=true", **outside).count("grpo_loss ") == 4

    sweep = ["model=tiny", "only=[eager,fused]", "-m", "seq_len=8,16", "measure.samples=2"]
    run(command, *sweep, **outside)
    rows = run(command, "aggregate", "outputs", "--format", "json", **outside)
    assert [row["status"] for row in json.loads(rows)] == ["ok"] * 4
    assert "Rows: 4 " in run(command, "compare", "outputs", "outputs", **outside)

    (tmp_path / "bench.py").unlink()
    page = ["outputs", "--format", "html", "--where", "seq_len=8"]
    assert "is the fastest" in run(sys.executable, "-m", "bench.aggregate", *page, **outside)


@pytest.mark.parametrize("name", ["bench.py", "bench/__init__.py"])
def test_the_kernels_import_beside_a_users_bench_and_need_no_hydra(outside, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("raise SystemExit('a module of the same name')")
    names = "GraphDecoder, fused_grpo_loss" if "/" in name else "FusedQKNorm, pack_lengths"
    code = f"import sys; from rlsweep import {names}; print(*sys.modules)"
    assert not {"bench", "hydra", "omegaconf"} & set(
        run(sys.executable, "-c", code, **outside).split()
    )
