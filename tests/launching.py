"""The real command as a process of its own, in a folder that holds the toy workload."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from bench.report.formats import as_json
from bench.report.load import load_report

ROOT = Path(__file__).resolve().parents[1]
TOY = ["--config-dir", "toy", "workload=toy", "measure.samples=2", "measure.warmup=0"]
FOR_TESTS_ALONE = ("CUDA_VISIBLE_DEVICES", "JAX_NUM_CPU_DEVICES", "PJRT_NPROC")
FRAGILE = "+workload.implementations.fragile={_target_:toy_kernels.fragile,_partial_:true}"
JOB_ENDS = """
from hydra.experimental.callback import Callback

class Ends(Callback):
    def on_job_end(self, config, job_return):
        with open("ends", "a") as ends:
            print(config.seed, job_return.status.name, file=ends)
"""


def doubling(name, **settings):
    fields = "".join(f",{key}:{value}" for key, value in settings.items())
    return (
        f"+workload.implementations.{name}={{_target_:toy_kernels.double,_partial_:true{fields}}}"
    )


def free_ports(count):
    with ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(server).getsockname()[1] for server in servers]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Desk:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {k: v for k, v in os.environ.items() if k not in FOR_TESTS_ALONE}
        shutil.copytree(ROOT / "tests/toy", folder / "toy")

    @contextmanager
    def start(self, *arguments, usual=TOY, prepare=lambda: None, **environment):
        def in_child():
            for number in (signal.SIGINT, signal.SIGHUP):  # a background pytest may ignore them
                signal.signal(number, signal.SIG_DFL)
            prepare()

        with subprocess.Popen(
            [sys.executable, ROOT / "launch.py", *usual, *arguments],
            cwd=self.folder,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=in_child,
            process_group=0,
        ) as launcher:
            try:
                yield launcher
            finally:
                launcher.kill()

    def finish(self, launcher):
        out, err = launcher.communicate(timeout=240)
        assert "Traceback" not in err
        return subprocess.CompletedProcess(launcher.args, launcher.returncode, out, err)

    def run(self, *arguments, **options):
        with self.start(*arguments, **options) as launcher:
            return self.finish(launcher)

    def resume(self, stopped):
        """Runs the command that a stopped launch printed."""
        _, _, *arguments = shlex.split(stopped.stderr.partition("To resume: ")[2])
        return self.run(*arguments, usual=())

    def plant(self, name):
        (note := self.folder / name).touch()
        return note

    def results(self):
        files = sorted(self.folder.rglob("result.json"), key=lambda file: file.stat().st_mtime_ns)
        return [json.loads(file.read_text()) for file in files]

    def ran(self, key="seed"):
        """What has run, in the order in which it was saved."""
        return [
            (result["point"][key], name, outcome["status"])
            for result in self.results()
            for name, outcome in result["implementations"].items()
        ]

    def verdicts(self):
        return {row["implementation"]: (row["status"], row["reason"]) for row in self.rows()}

    def await_no_process(self):
        """Of all that were started in this folder."""

        def is_left(process):
            is_here = process.info["cwd"] == str(self.folder)
            return is_here and process.pid != os.getpid() and not is_gone(process)

        wait_until(lambda: not any(map(is_left, psutil.process_iter(["cwd"]))))

    def rows(self):
        def refuse(message):
            raise AssertionError(message)

        return json.loads(as_json(load_report([self.folder], refuse)))
