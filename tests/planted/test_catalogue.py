"""Every planted fault is caught, and no right implementation is refused.

To add a workload, list its module in TABLES. It has `POINT`, the overrides of a tiny point, and
`FAULTS` and `RIGHT`, which map names to implementations that have not been set up. No one point
shows all the decoders' faults, so those meet the points of their check sweep.
"""

from functools import cache

import jax
import pytest
import torch.distributed as dist
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from bench.run.plan import plan_points
from bench.workloads.decoding.implementations.hf import Generate
from bench.workloads.decoding.problem import DecodingProblem
from tests.planted import calibration, decoding, grpo_loss, grpo_step, sequence_packing, tp_qknorm
from tests.planted.judging import make_problem, verdict

TABLES = {
    table.__name__.rpartition(".")[2]: table
    for table in (grpo_loss, grpo_step, tp_qknorm, sequence_packing, calibration)
}
FAULTS = [(workload, name) for workload, table in TABLES.items() for name in table.FAULTS]
SEEDS = 20
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="module", autouse=True)
def shared_compilations(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compilations")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    reset_cache()
    yield
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()


def test_there_are_at_least_fifty_faults():
    assert len(FAULTS) + len(decoding.FAULTS) >= 50


@pytest.mark.parametrize(("workload", "name"), FAULTS)
def test_the_fault_is_caught(workload, name):
    table = TABLES[workload]
    assert verdict(make_problem(table.POINT), table.FAULTS[name])


@pytest.mark.parametrize("name", grpo_loss.HEAD_FAULTS)
def test_the_fault_in_a_models_head_is_caught(name, tmp_path):
    fields, fault = grpo_loss.HEAD_FAULTS[name]
    point = grpo_loss.point_with_head(tmp_path, fields)
    assert verdict(make_problem(point), fault)
    assert verdict(make_problem(point), grpo_loss.RIGHT["fused"]) is None


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("workload", TABLES)
def test_no_right_implementation_is_refused(workload, seed):
    table = TABLES[workload]
    found = {n: verdict(make_problem(table.POINT, seed), right) for n, right in table.RIGHT.items()}
    assert found == dict.fromkeys(table.RIGHT)


@cache
def hard_rollouts():
    plan = plan_points(["sweep=check_rollout", "dtype=fp32"], multirun=False)
    return [DecodingProblem(planned.point, "cpu") for planned in plan]


@pytest.mark.parametrize("fault", decoding.FAULTS)
def test_the_decoders_fault_is_caught(fault):
    assert any(decoding.verdict(problem, decoding.Plain(fault), 2) for problem in hard_rollouts())


def test_transformers_own_decoder_is_not_refused():
    assert {decoding.verdict(problem, Generate(), 2) for problem in hard_rollouts()} == {None}
