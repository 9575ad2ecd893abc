import os
import subprocess
import sys

import pytest
import torch

from tests.trl.training import assert_same, update_error
from tests.trl.two_ranks import CASES


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each rank and case, our run and TRL's."""
    folder = tmp_path_factory.mktemp("ranks")
    settings = os.environ | {
        "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }  # fmt: skip
    command = [sys.executable, "-m", "tests.trl.two_ranks", str(folder)]
    ranks = [subprocess.Popen(command, env=settings | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        assert [rank.wait(400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"runs_{rank}.pt") for rank in range(2)]


def test_two_ranks_train_as_under_trl(runs):
    """It is one test, so that xdist starts the ranks once."""
    for case in CASES:
        for rank in runs:
            assert_same(*rank[case])
        assert update_error(runs[1][case][0][0], runs[0][case][0][0]) == 0, case
