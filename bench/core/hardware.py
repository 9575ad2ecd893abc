"""The schema of a `conf/hardware` file."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from omegaconf import MISSING

from bench.core.errors import InputError, require_choice, require_positive, require_range

HARDWARE_OF_DEVICE = {"cpu": "cpu", "gpu": "single_gpu"}
DEFAULT_PORT = 29400  # torchrun's
# Far above real use; they keep a slip of the keyboard from stalling the machine.
MAX_MEMORY_GIB = 2**30
MAX_RANKS = 512
MAX_RANKS_PER_NODE = 128


@dataclass
class SlurmRequest:
    """What a point's job asks for on each node; None leaves it to the cluster."""

    gpus: int | None = None
    cpus: int | None = None
    memory_gib: int | None = None


@dataclass
class HardwareConfig:
    name: str = MISSING
    device: str = MISSING  # "cpu", "gpu", or "auto" for a GPU if there is one
    devices: list[int] | None = None  # GPUs to spread the points over
    memory_limit_gib: float | None = None
    slurm: SlurmRequest = field(default_factory=SlurmRequest)

    launcher: str | None = None  # what starts the ranks; None is one process
    world_size: int | None = None  # over all nodes; None is a rank for each GPU
    share_device: bool = False  # allows more ranks than GPUs
    nnodes: int = 1
    node_rank: int = 0
    rdzv_endpoint: str | None = None  # node 0's host:port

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
            "world_size": self.world_size if self.launcher else None,
            "nnodes": self.nnodes if self.nnodes > 1 else None,
            "share_device": self.share_device or None,
        }

    def validate(self) -> None:
        require_choice("hardware.device", self.device, ["auto", *HARDWARE_OF_DEVICE])
        if self.memory_limit_gib is not None:
            require_positive("hardware.memory_limit_gib", self.memory_limit_gib)
            require_range("hardware.memory_limit_gib", self.memory_limit_gib, 0, MAX_MEMORY_GIB)
        self._validate_ranks()
        for name, amount in vars(self.slurm).items():
            require_range(f"hardware.slurm.{name}", amount, 1)
        self._validate_devices()

    def _validate_ranks(self) -> None:
        require_range("hardware.world_size", self.world_size, 1, MAX_RANKS)
        require_range("hardware.nnodes", self.nnodes, 1, MAX_RANKS)
        require_range("hardware.node_rank", self.node_rank, 0, MAX_RANKS - 1)
        if self.rdzv_endpoint is not None:
            _ = self.endpoint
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
        require_choice("hardware.launcher", self.launcher, ["torchrun"])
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

    def _validate_devices(self) -> None:
        if self.devices is None:
            return
        if self.device == "cpu":
            raise InputError(f"hardware.devices: names GPUs, and hardware={self.name} has none")
        if self.launcher:
            raise InputError(
                f"hardware.devices: gives each GPU points of its own; for hardware={self.name}, "
                "choose the GPUs with CUDA_VISIBLE_DEVICES"
            )
        if not self.devices or not all(isinstance(i, int) and i >= 0 for i in self.devices):
            raise InputError("hardware.devices: must list GPUs by index, such as [0,1]")
        if len(set(self.devices)) < len(self.devices):
            raise InputError("hardware.devices: names a GPU twice, and each runs one point")
