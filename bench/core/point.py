"""The schema of one point's configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from omegaconf import MISSING

from bench.core.errors import InputError, require_choice, require_range
from bench.core.sampling import MeasureConfig

AXES = ("seq_len", "batch_size", "dtype", "seed")
DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
DTYPE_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
HARDWARE_OF_DEVICE = {"cpu": "cpu", "gpu": "single_gpu"}
# Far above real use; they keep a slip of the keyboard from stalling the launcher.
MAX_SIZE = 2**30
MAX_BATCH_SIZE = 2**20
MAX_TIMEOUT_S = 7 * 24 * 3600


@dataclass
class ModelConfig:
    name: str = MISSING
    hidden_size: int = MISSING
    vocab_size: int = MISSING
    tiny: bool = False  # selects the workload's small default sizes


@dataclass(unsafe_hash=True)  # frozen would make the config node read-only
class HardwareConfig:
    name: str = MISSING
    device: str = MISSING  # "cpu", "gpu", or "auto" for a GPU if there is one


@dataclass
class Point:
    workload: Any = MISSING  # a Workload, typed by its own `_target_`
    model: ModelConfig = MISSING
    hardware: HardwareConfig = MISSING
    measure: MeasureConfig = MISSING
    seq_len: int | None = None
    batch_size: int | None = None
    dtype: str | None = None
    seed: int | None = None
    only: Any = None  # a name or a list of names
    output_dir: str = "outputs"
    timeout_s: float = 600
    dry_run: bool = False
    profile: bool = False

    def __post_init__(self) -> None:
        if self.dtype is not None:
            self.dtype = DTYPE_ALIASES.get(self.dtype.lower(), self.dtype.lower())

    def validate(self) -> None:
        for axis in AXES:
            value, used = getattr(self, axis), axis in self.workload.axes
            if used and value is None:
                raise InputError(f"{axis}: workload {self.workload.name} needs a value")
            if not used and value is not None:
                raise InputError(
                    f"{axis}={value}: workload {self.workload.name} does not use it; "
                    f"its axes are {', '.join(self.workload.axes)}"
                )
        require_range("seq_len", self.seq_len, 1, MAX_SIZE)
        require_range("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        require_range("seed", self.seed, 0, 2**32 - 1)
        if self.dtype is not None:
            require_choice("dtype", self.dtype, ["auto", *DTYPE_BYTES])
        require_range("model.hidden_size", self.model.hidden_size, 1, MAX_SIZE)
        require_range("model.vocab_size", self.model.vocab_size, 2, MAX_SIZE)
        require_choice("hardware.device", self.hardware.device, ["auto", *HARDWARE_OF_DEVICE])
        require_range("timeout_s", self.timeout_s, 0.001, MAX_TIMEOUT_S)
        self.measure.validate()
        self.workload.validate(self)

    def identity(self) -> dict[str, Any]:
        """What is computed, and where, under the command line's keys."""
        shape = {k: v for k, v in asdict(self.model).items() if k not in ("name", "tiny")}
        return {
            "workload": self.workload.name,
            "model": self.model.name,
            "hardware": self.hardware.name,
            **{axis: getattr(self, axis) for axis in AXES},
            **{f"model.{key}": value for key, value in shape.items()},
            **{f"workload.{key}": value for key, value in self.workload.settings().items()},
        }


def distinguishing_keys(identities: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values differ, but for those that the workload's or model's name explains."""
    seen: dict[str, dict[object, set[str]]] = {}
    for identity in identities:
        for key, value in identity.items():
            group = key.partition(".")[0]
            owner = identity[group] if group in ("workload", "model") else None
            seen.setdefault(key, {}).setdefault(owner, set()).add(repr(value))
    return [key for key, owners in seen.items() if any(len(v) > 1 for v in owners.values())]


def as_typed(value: object) -> str:
    """A value as the command line spells it."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def override_key(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]
