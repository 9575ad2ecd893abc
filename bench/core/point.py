"""The schema of one point's configuration."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any

from omegaconf import MISSING

from bench.core.errors import InputError, require_choice, require_range
from bench.core.hardware import HARDWARE_OF_DEVICE as HARDWARE_OF_DEVICE
from bench.core.hardware import HardwareConfig as HardwareConfig
from bench.core.hardware import SlurmRequest as SlurmRequest
from bench.core.hub import files_digest
from bench.core.model import RANDOM, ModelConfig
from bench.core.sampling import MeasureConfig
from bench.core.workload import TIME_UNITS

AXES = ("seq_len", "batch_size", "dtype", "seed")
DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
DTYPE_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
# Far above real use; they keep a slip of the keyboard from stalling the launcher.
MAX_SIZE = 2**30
MAX_BATCH_SIZE = 2**20
MAX_TIMEOUT_S = 7 * 24 * 3600
# Keys of a point's identity that are usually null, and that a stored result may lack.
OPTIONAL_KEYS = (
    "hardware.memory_limit_gib", "hardware.world_size", "hardware.nnodes", "hardware.share_device",
    "hardware.mesh", "find_max", "model.weights",
)  # fmt: skip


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
    find_max: str | None = None  # the key of an integer setting, whose largest value is sought
    resume: bool = False
    dry_run: bool = False
    profile: bool = False
    debug: bool = False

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
        self.model.validate()
        if self.model.weights != RANDOM and "weights" not in self.workload.model_keys(self.model):
            raise InputError(
                f"model.weights={self.model.weights}: workload {self.workload.name} takes only "
                "the model's shapes"
            )
        require_range("timeout_s", self.timeout_s, 0.001, MAX_TIMEOUT_S)
        if self.find_max is not None:
            self._require_searchable(self.find_max)
        self.hardware.validate()
        self._require_fitting_hardware()
        if self.debug and (self.hardware.launcher or self.hardware.devices):
            raise InputError(
                "debug=true: runs in this process on one device; use hardware=cpu or "
                "hardware=single_gpu, without hardware.devices"
            )
        self.measure.validate()
        require_choice("workload.time_unit", self.workload.time_unit, TIME_UNITS)
        self.workload.validate(self)

    def size(self, key: str) -> int:
        """The value of an integer setting, such as `seq_len` or `workload.new_tokens`."""
        return int(attrgetter(key)(self))

    def resized(self, key: str, size: int) -> "Point":
        group, _, name = key.rpartition(".")
        change: dict[str, Any] = {name: size}
        if group:
            change = {group: replace(getattr(self, group), **change)}
        return replace(self, **change)

    def _require_searchable(self, key: str) -> None:
        values = {axis: getattr(self, axis) for axis in self.workload.axes if axis != "seed"}
        groups = {
            "workload": self.workload.settings(),
            "model": self.workload.model_keys(self.model),
        }
        for group, settings in groups.items():
            own = {field.name for field in fields(getattr(self, group))}
            values |= {f"{group}.{name}": value for name, value in settings.items() if name in own}
        if key in values and as_typed(values[key]) in ("null", "0"):
            raise InputError(
                f"find_max={key}: starts from {key}={as_typed(values[key])}; "
                "give it an integer of at least 1"
            )
        sizes = [name for name, value in values.items() if type(value) is int and value >= 0]
        require_choice("find_max", key, sizes)

    def _require_fitting_hardware(self) -> None:
        hardware, workload = self.hardware, self.workload
        if hardware.mesh and not workload.sharded:
            other = "multi_gpu" if workload.distributed else "auto"
            cause = f"does not run on a mesh; use hardware={other}"
        elif hardware.mesh or not hardware.launcher or workload.distributed:
            return
        elif workload.sharded:
            cause = f"runs on a mesh, not as ranks; use hardware={hardware.device}_mesh"
        else:
            cause = (
                "is not distributed, so every rank would run all of it; "
                "to spread its points, use hardware.devices"
            )
        raise InputError(f"hardware={hardware.name}: workload {workload.name} {cause}")

    def identity(self) -> dict[str, Any]:
        """Returns what is computed, and where, under the command line's keys."""
        shape = self.workload.model_keys(self.model)
        if self.model.id:
            digest = files_digest(self.model.id, with_weights=self.model.weights != RANDOM)
            shape = shape | {"files_digest": digest}
        return {
            "workload": self.workload.name,
            "model": self.model.name,
            "hardware": self.hardware.name,
            **{axis: getattr(self, axis) for axis in AXES},
            **self.workload.columns(),
            **{f"model.{key}": value for key, value in shape.items()},
            **{f"workload.{key}": value for key, value in self.workload.settings().items()},
            **{f"hardware.{key}": value for key, value in self.hardware.identity().items()},
            "find_max": self.find_max,
        }


def as_asked(identity: Mapping[str, Any]) -> dict[str, Any]:
    """A point's identity without the size that `find_max` found."""
    asked = {**identity, **{key: identity.get(key) for key in OPTIONAL_KEYS}}
    return asked | {axis: None} if (axis := asked["find_max"]) else asked


def distinguishing_keys(identities: Iterable[Mapping[str, Any]]) -> list[str]:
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


def as_literal(value: Any) -> Any:
    """Resolved values, escaped so that OmegaConf takes no `${` in their texts for a reference."""
    if isinstance(value, dict):
        return {key: as_literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_literal(item) for item in value]
    is_at_risk = isinstance(value, str) and "${" in value
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if is_at_risk else value


def override_key(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]
