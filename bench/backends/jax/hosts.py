"""This process as one of several that `jax.distributed` joins, one on each node."""

import os
import socket
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import jax
import numpy as np
from jax.experimental import multihost_utils

from bench.backends.jax.mesh import make_mesh
from bench.backends.jax.private import keep_gloo_on
from bench.core.errors import InputError
from bench.core.hardware import HardwareConfig

NAME_BYTES = 256


@dataclass
class HostState:
    """What this process knows of the others. It stays empty in a process that is alone."""

    neighbours: list[int] = field(default_factory=list)  # the process ids of those on this host
    calls_returned: int = 0


host_state = HostState()


def join(hardware: HardwareConfig) -> dict[str, Any]:
    """Gives JAX every setting, or it would ask a cluster or a cloud's metadata server for it."""
    address, rank = os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["RANK"])
    jax.distributed.initialize(
        address,
        hardware.nnodes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    host = str(urlsplit(f"//{address}").hostname)
    if hardware.device == "cpu" and ip_address(host).is_loopback:
        keep_gloo_on(host)
    mesh = make_mesh(hardware)
    if len(kinds := sorted({device.device_kind for device in mesh.devices.flat})) > 1:
        raise InputError(f"the nodes' devices are of different kinds: {', '.join(kinds)}")
    hosts = [text.split() for text in _gather(f"{rank} {os.getpid()} {socket.gethostname()}")]
    host_state.neighbours = [
        int(pid) for node, pid, name in hosts if name == socket.gethostname() and int(node) != rank
    ]
    ranks = [{"rank": int(node), "host": name, "pid": int(pid)} for node, pid, name in hosts]
    return {"collectives": f"jax {jax.__version__}", "ranks": ranks}


def line_up() -> None:
    """Waits for all hosts, so that no host's time includes its wait for another to begin."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("rlsweep")


def _gather(text: str) -> list[str]:
    own = np.frombuffer(text.encode().ljust(NAME_BYTES)[:NAME_BYTES], np.uint8)
    return [row.tobytes().decode() for row in multihost_utils.process_allgather(own)]
