import json
import os
import subprocess
import sys


def test_the_wheel_works_outside_the_checkout(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    site = tmp_path / "site"
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    conf = run(sys.executable, "-c", "import bench.run.compose as c; print(c.CONF_DIR)", **outside)
    assert conf.strip() == str(site / "bench/conf")
    assert (
        len(run(site / "bin/rlsweep", "sweep=grpo_vocab", "dry_run=true", **outside).splitlines())
        == 4
    )
    sweep = ["model=tiny", "only=[eager,fused]", "-m", "seq_len=8,16", "measure.samples=2"]
    (tmp_path / "bench.py").write_text("raise SystemExit('a script of the same name')")
    run(site / "bin/rlsweep", *sweep, **outside)
    (tmp_path / "bench.py").unlink()
    rows = run(sys.executable, "-m", "bench.aggregate", "outputs", "--format", "json", **outside)
    assert [row["status"] for row in json.loads(rows)] == ["ok"] * 4
    page = ["outputs", "--format", "html", "--where", "seq_len=8"]
    assert "is the fastest" in run(sys.executable, "-m", "bench.aggregate", *page, **outside)
