import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import settings

from bench import aggregate
from bench.run import cli
from bench.run.pool.forked import start_server
from tests.launching import Desk

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # a worker names its own
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("PJRT_NPROC", "16")  # as the backend does, for tests that start JAX first
if not HAS_GPU:  # compiling is most of what a tiny model costs
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )

LOCKS = TemporaryDirectory()  # or tests that run side by side would warn of each other's launches
os.environ["RLSWEEP_LOCK_DIR"] = LOCKS.name

# These interpret or compile kernels, run whole models, or start a browser or a simulation.
SLOW_FILES = re.compile(
    r"trl/test_(?!packs)|workloads/test_grpo_step|"
    r"kernels/test_(?!packer)|workloads/test_(packing_(?!lengths)|decoding_)|test_browser|_rates\.py"
)

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if {"launch", "desk"} & set(item.fixturenames) or SLOW_FILES.search(item.nodeid):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@dataclass
class Launched:
    code: int
    out: str
    err: str
    rows: list
    folder: Path

    def __getitem__(self, name):
        (row,) = [row for row in self.rows if row["implementation"] == name]
        return row

    def results(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.rglob("result.json"))]


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    """The real command, in this process so that the workers' parent starts only once."""

    start_server("bench.backends.torch")
    monkeypatch.setattr(sys, "path", [*sys.path])  # A launch adds its folder, for its own modules.

    def run(*arguments, hardware="cpu"):
        folder = tmp_path / "outputs"
        usual = ["model=tiny", f"hardware={hardware}", "measure=quick", f"output_dir={folder}"]
        given = {argument.partition("=")[0] for argument in arguments}
        usual = [argument for argument in usual if argument.partition("=")[0] not in given]
        monkeypatch.setattr(sys, "argv", ["launch.py", *usual, *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        rows = []
        if any(folder.rglob("result.json")):
            aggregate.main([str(folder), "--format", "json"])
            rows = json.loads(capsys.readouterr().out)
        return Launched(stop.value.code, out, err, rows, folder)

    return run


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)
