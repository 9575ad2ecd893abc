"""The schema of a `conf/hardware` file."""

import math
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from omegaconf import MISSING

from bench.core.errors import InputError, require_choice, require_positive, require_range

HARDWARE_OF_DEVICE = {"cpu": "cpu", "gpu": "single_gpu", "tpu": "tpu_mesh"}
TORCHRUN, JAX_DISTRIBUTED = "torchrun", "jax"  # launchers
ALL_GPUS = -1  # as a mesh's first size
DEFAULT_PORT = 29400  # torchrun's
# Far above real use; they keep a slip of the keyboard from stalling the machine.
MAX_MEMORY_GIB = 2**30
MAX_RANKS = 512
MAX_RANKS_PER_NODE = 128
MAX_MESH_DEVICES = 2**14


@dataclass
class SlurmRequest:
    """What a point's job asks for on each node; None leaves it to the cluster."""

    gpus: int | None = None
    cpus: int | None = None
    memory_gib: int | None = None


@dataclass
class HardwareConfig:
    name: str = MISSING
    device: str = MISSING  # "cpu", "gpu", "tpu", or "auto" for a GPU if there is one
    devices: list[int] | None = None  # GPUs to spread the points over
    memory_limit_gib: float | None = None
    slurm: SlurmRequest = field(default_factory=SlurmRequest)

    launcher: str | None = None  # what starts the ranks; None is one process
    world_size: int | None = None  # over all nodes; None is a rank for each GPU
    share_device: bool = False  # allows more ranks than GPUs
    nnodes: int = 1
    node_rank: int = 0
    rdzv_endpoint: str | None = None  # node 0's host:port

    mesh: list[int] | None = None  # the sizes of (fsdp, tp), over all nodes

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit_gib is None else int(self.memory_limit_gib * 2**30)

    @property
    def ranks(self) -> int:
        return self.world_size or 1

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nnodes

    @property
    def mesh_shape(self) -> tuple[int, int]:
        """Until the GPUs are counted, ALL_GPUS stands for the fewest that could serve."""
        fsdp, tp = self.mesh or (1, 1)
        return (self.nnodes // math.gcd(self.nnodes, tp) if fsdp == ALL_GPUS else fsdp), tp

    @property
    def mesh_devices(self) -> int:
        return math.prod(self.mesh_shape)

    @property
    def devices_per_node(self) -> int:
        return self.mesh_devices // self.nnodes if self.mesh else self.ranks_per_node

    @property
    def endpoint(self) -> tuple[str, int]:
        try:
            parts = urlsplit(f"//{self.rdzv_endpoint or ''}")
            if parts.hostname and parts.port != 0 and not parts.path:
                parts.hostname.encode("idna")
                return parts.hostname, parts.port or DEFAULT_PORT
        except ValueError:
            pass
        raise InputError(
            "hardware.rdzv_endpoint: must be node 0's address as host or host:port, "
            f"not {self.rdzv_endpoint or 'empty'}"
        )

    def identity(self) -> dict[str, Any]:
        """Null wherever a key is idle."""
        return {
            "memory_limit_gib": self.memory_limit_gib,
            "world_size": self.world_size if self.launcher == TORCHRUN else None,
            "nnodes": self.nnodes if self.nnodes > 1 else None,
            "share_device": self.share_device or None,
            "mesh": self.mesh and f"[{','.join(map(str, self.mesh))}]",
        }

    def validate(self) -> None:
        require_choice("hardware.device", self.device, ["auto", *HARDWARE_OF_DEVICE])
        if self.memory_limit_gib is not None:
            require_positive("hardware.memory_limit_gib", self.memory_limit_gib)
            require_range("hardware.memory_limit_gib", self.memory_limit_gib, 0, MAX_MEMORY_GIB)
        self._validate_ranks()
        for name, amount in vars(self.slurm).items():
            require_range(f"hardware.slurm.{name}", amount, 1)
        self._validate_mesh()
        self._validate_devices()

    def _validate_ranks(self) -> None:
        require_range("hardware.world_size", self.world_size, 1, MAX_RANKS)
        require_range("hardware.nnodes", self.nnodes, 1, MAX_RANKS)
        require_range("hardware.node_rank", self.node_rank, 0, MAX_RANKS - 1)
        if self.rdzv_endpoint is not None:
            _ = self.endpoint
        if self.mesh is not None:
            return
        if self.launcher is None:
            asked = {
                "world_size": self.ranks > 1,
                "nnodes": self.nnodes > 1,
                "share_device": self.share_device,
            }
            for key in filter(asked.get, asked):
                raise InputError(
                    f"hardware.{key}: hardware={self.name} is one process; "
                    "use hardware=multi_gpu or hardware=multi_cpu"
                )
            return
        require_choice("hardware.launcher", self.launcher, [TORCHRUN])
        if self.device == "cpu" and self.share_device:
            raise InputError(f"hardware.share_device: is for GPUs; hardware={self.name} has none")
        if self.world_size and self.world_size % self.nnodes:
            raise InputError(
                f"hardware.world_size={self.world_size}: counts the ranks of all nodes, so it "
                f"must be a multiple of hardware.nnodes={self.nnodes}"
            )
        if self.ranks_per_node > MAX_RANKS_PER_NODE:
            raise InputError(
                f"hardware.world_size={self.world_size}: a node takes at most "
                f"{MAX_RANKS_PER_NODE} ranks; raise hardware.nnodes"
            )

    def _validate_mesh(self) -> None:
        if self.mesh is None:
            if self.device == "tpu":
                raise InputError("hardware.device=tpu: needs a mesh; use hardware=tpu_mesh")
            return
        if self.launcher != (JAX_DISTRIBUTED if self.nnodes > 1 else None) or self.device == "auto":
            raise InputError(
                f"hardware.mesh: hardware={self.name} has none; "
                "use hardware=tpu_mesh, hardware=gpu_mesh or hardware=cpu_mesh"
            )
        if self.ranks != self.nnodes or self.share_device:
            raise InputError(
                f"hardware.{'share_device' if self.share_device else 'world_size'}: "
                f"hardware={self.name} is one process on each node; set hardware.mesh"
            )
        key = f"hardware.mesh={self.identity()['mesh'] or []}"
        if len(self.mesh) != 2 or not all(type(size) is int for size in self.mesh):
            raise InputError(f"{key}: must be the sizes of fsdp and tp, such as [4,1]")
        if self.mesh[1] < 1 or (
            self.mesh[0] < 1 and (self.mesh[0], self.device) != (ALL_GPUS, "gpu")
        ):
            raise InputError(f"{key}: sizes must be at least 1")
        if self.mesh_devices % self.nnodes:
            raise InputError(f"{key}: does not divide among hardware.nnodes={self.nnodes}")
        if self.mesh_devices > MAX_MESH_DEVICES or self.devices_per_node > MAX_RANKS_PER_NODE:
            raise InputError(
                f"{key}: a mesh has at most {MAX_MESH_DEVICES} devices, and {MAX_RANKS_PER_NODE} "
                "on each of its hardware.nnodes"
            )

    def _validate_devices(self) -> None:
        if self.devices is None:
            return
        if self.device in ("cpu", "tpu"):
            raise InputError(f"hardware.devices: names GPUs, and hardware={self.name} has none")
        if self.launcher or self.mesh:
            raise InputError(
                f"hardware.devices: gives each GPU points of its own; for hardware={self.name}, "
                "choose the GPUs with CUDA_VISIBLE_DEVICES"
            )
        if not self.devices or not all(isinstance(i, int) and i >= 0 for i in self.devices):
            raise InputError("hardware.devices: must list GPUs by index, such as [0,1]")
        if len(set(self.devices)) < len(self.devices):
            raise InputError("hardware.devices: names a GPU twice, and each runs one point")
