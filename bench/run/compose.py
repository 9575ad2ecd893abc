"""From Hydra overrides to a validated point, or one line on what is wrong with them."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from bench.core.errors import InputError, first_line, suggest
from bench.core.point import Point, override_key
from bench.core.workload import Workload

T = TypeVar("T")

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the folder inside the package, and a checkout beside it.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
CONFIG_NAME = "config"
HYDRA_VERSION = "1.3"
_CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError, ValueError, OSError)


def _if_tiny(small: object, full: object, *, _root_: DictConfig) -> object:
    return small if _root_.model.tiny else full


ConfigStore.instance().store(name="point_schema", node=Point)
OmegaConf.register_new_resolver("if_tiny", _if_tiny, replace=True)


@contextmanager
def composing() -> Iterator[None]:
    """Hydra's context for the functions below."""
    if (folder := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(folder)  # last, so that a user's files shadow no library
    with initialize_config_dir(str(CONF_DIR), version_base=HYDRA_VERSION):
        yield


def group_options(group: str) -> list[str]:
    return GlobalHydra.instance().config_loader().get_group_options(group)


def compose_config(overrides: Sequence[str], with_hydra: bool = False) -> DictConfig:
    try:
        return compose(CONFIG_NAME, list(overrides), return_hydra_config=with_hydra)
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        advice = suggest(option, error.options or group_options(group))
        raise InputError(f"{group}={option}: unknown option; {advice}") from None
    except _CONFIG_ERRORS as error:
        raise InputError(_explain(overrides, error)) from None


def to_point(config: DictConfig) -> Point:
    """Merges into the schemas again, because `+key=` gets any key past Hydra."""
    try:
        values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {first_line(error)}") from None
    point = _validated(Point, values, "")
    point.workload = _validated(_workload_class(point.workload), point.workload, "workload.")
    point.validate()
    _require_backend(point.workload.backend)
    return point


def _require_backend(package: str) -> None:
    try:
        resolve_name(f"{package}.open_backend")
    except (AttributeError, ImportError, ValueError):
        raise InputError(
            f"workload.backend={package}: is not a backend such as bench.backends.torch"
        ) from None


def _workload_class(config: object) -> type[Workload]:
    target = config.get("_target_") if isinstance(config, dict) else None
    try:
        found = resolve_name(str(target))  # Hydra's get_class would log several lines
    except (AttributeError, ImportError, ValueError) as error:
        raise InputError(f"workload._target_={target}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Workload)):
        raise InputError(f"workload._target_={target}: is not a subclass of Workload")
    return found


def _validated(schema: type[T], values: dict[str, Any], prefix: str) -> T:
    structured = OmegaConf.structured(schema)
    try:
        return cast(T, OmegaConf.to_object(OmegaConf.merge(structured, values)))
    except ConfigKeyError as error:
        key = f"{prefix}{error.full_key}"
        known = [name for name in _keys(values, prefix) if not f"{name}.".startswith(f"{key}.")]
        raise InputError(f"{key}: unknown key; {_suggest_key(key, known)}") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{prefix}{error.full_key}: {first_line(error)}") from None


def _explain(overrides: Sequence[str], error: Exception) -> str:
    """Finds the first override that Hydra refuses; its own advice, `+key`, would hide a slip."""
    # Groups and the search path first, because they decide which keys exist.
    ordered = sorted(overrides, key=lambda text: not _selects_files(text))
    config = None
    for count in range(len(ordered) + 1):
        try:
            config = compose(CONFIG_NAME, ordered[:count], return_hydra_config=True)
        except _CONFIG_ERRORS as found:
            error = found
            break
    cause = error.__cause__ or error
    reason = str(cause) if isinstance(cause, YAMLError) else first_line(cause)
    if config is None:
        return reason

    override = ordered[count - 1]
    key = override_key(override)
    known = list(_keys(OmegaConf.to_container(config), ""))
    if key in known or _selects_files(override) or override.startswith("+"):
        return f"{override}: {reason}"
    if key.startswith("workload.implementations.") and "_target_" in override:
        return f"{key}: is a new implementation; put + before it"
    if key.startswith("workload.implementations.") and key.split(".")[3:4] == ["variants"]:
        return f"{key}: is a new key; put + before it"
    return f"{key}: unknown key; {_suggest_key(key, known)}"


def _selects_files(override: str) -> bool:
    key = override_key(override)
    return key == "hydra.searchpath" or bool(group_options(key))


def _suggest_key(key: str, known: Sequence[str]) -> str:
    if not key.startswith("hydra."):
        known = [name for name in known if name.partition(".")[0] != "hydra"]
    # `beta` for `workload.beta`: the right name in the wrong place.
    leaf = key.rpartition(".")[2]
    misplaced = [name for name in known if name.rpartition(".")[2] == leaf and leaf != "_target_"]
    if len(misplaced) == 1:
        return f"did you mean {misplaced[0]}?"
    parent = key.rpartition(".")[0]
    siblings = [name for name in known if name.rpartition(".")[0] == parent]
    return suggest(key, siblings or [name for name in known if name.count(".") <= key.count(".")])


def _keys(node: object, prefix: str) -> Iterator[str]:
    if isinstance(node, dict):
        for name, child in node.items():
            yield f"{prefix}{name}"
            yield from _keys(child, f"{prefix}{name}.")
