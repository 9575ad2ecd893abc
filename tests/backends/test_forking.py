import subprocess
import sys

import pytest

# Each fork stands for a worker whose first parallel work is in threads, as when weights load.
FORKED_WORKERS = """
import os, threading, torch
from bench.backends.torch.cpu import CpuBackend
from bench.backends.torch.forking import keeping_forkable

def convert():
    together.wait()
    weights.to(torch.bfloat16)

with keeping_forkable():
    together, weights = threading.Barrier(4), torch.empty(100_000)
for _ in range(40):
    if not os.fork():
        CpuBackend()
        threads = [threading.Thread(target=convert) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.slow
def test_a_forked_workers_threads_can_begin_their_work_together():
    done = subprocess.run([sys.executable, "-c", FORKED_WORKERS], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
