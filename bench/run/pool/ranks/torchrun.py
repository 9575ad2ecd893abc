"""Runs one node's torchrun, or its lone rank, in a worker that cannot outlive the launcher."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from bench.run.messages import Send
from bench.run.pool.forked import ForkedWorker, ForkedWorkers, same_imports
from bench.run.pool.interface import WorkerDied
from bench.run.worker.process import reachable
from bench.run.worker.wire import SECRET_VARIABLE, Address


@dataclass(frozen=True)
class RankOrder:
    """Tells every node which ranks to start."""

    nnodes: int
    ranks_per_node: int
    launcher: Address  # where the ranks report
    port: int  # of torchrun's store or JAX's coordinator, on the same host
    environment: Mapping[str, str]  # beyond the node's own
    log: Path
    uses_torchrun: bool = True  # or else the node has one rank, which is started directly


@contextmanager
def start_torchrun(order: RankOrder, node_rank: int, secret: str) -> Iterator[ForkedWorker]:
    """Starts torchrun, and reports only its exit code. Needs `start_server`."""
    host, port = order.launcher
    endpoint = f"[{host}]:{order.port}" if ":" in host else f"{host}:{order.port}"
    log = reachable(order.log)
    rank = ["bench.run.worker.rank", host, str(port), str(log)]
    torchrun = [
        "bench.backends.torch.agent",
        f"--nnodes={order.nnodes}", f"--node-rank={node_rank}",
        f"--nproc-per-node={order.ranks_per_node}", f"--log-dir={os.devnull}",
        "--rdzv-backend=static", f"--rdzv-endpoint={endpoint}", "--module",
    ]  # fmt: skip
    command = [sys.executable, "-m", *torchrun * order.uses_torchrun, *rank]
    cores = len(os.sched_getaffinity(0))
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // order.ranks_per_node))}
    if ip_address(host).is_loopback:
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment = {**defaults, **os.environ, **order.environment, **same_imports()}
    if not order.uses_torchrun:
        environment |= {"RANK": str(node_rank), "JAX_COORDINATOR_ADDRESS": endpoint}
    workers = ForkedWorkers(None, environment | {SECRET_VARIABLE: secret})
    with closing(workers), workers.start(log, _run, command) as agent:
        yield agent


def explain_end(agent: ForkedWorker) -> str:
    """Says how torchrun ended, once it has."""
    try:
        return f"the ranks' starter exited with code {agent.receive(None)}"
    except WorkerDied as death:
        return f"the ranks' starter ended: {death}"


def _run(send: Send, command: list[str]) -> None:
    send(subprocess.run(command, stdin=subprocess.DEVNULL).returncode)
