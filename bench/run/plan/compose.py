"""From Hydra overrides to a validated point, or one line on what is wrong with them."""

import math
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from bench.core.errors import InputError, describe, first_line, suggest
from bench.core.files import shipped_folder
from bench.core.hub import model_name, model_shape
from bench.core.model import RANDOM
from bench.core.point import Point, as_literal, override_key
from bench.core.workload import Workload

T = TypeVar("T")

CONF_DIR = shipped_folder("conf")
CONFIG_NAME = "config"
HYDRA_VERSION = "1.3"
_CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError, ValueError, OSError)


def _if_tiny(small: object, full: object, *, _root_: DictConfig) -> object:
    return small if _root_.model.tiny else full


def _for_node(each: int, world_size: int | None, nnodes: int) -> int | None:
    """Returns what one node's ranks take together. Validation names any bad count later."""
    return None if world_size is None else each * max(1, world_size // max(1, nnodes))


def _if_several(count: int, value: object) -> object:
    return value if count > 1 else None


def _for_mesh(each: int, mesh: Sequence[object], nnodes: int) -> int | None:
    """Returns what one node's devices of a mesh take together."""
    sizes = [size for size in mesh or () if isinstance(size, int)]
    return _for_node(each, math.prod(sizes) if min(sizes, default=0) > 0 else None, nnodes)


ConfigStore.instance().store(name="point_schema", node=Point)
OmegaConf.register_new_resolver("if_tiny", _if_tiny, replace=True)
OmegaConf.register_new_resolver("for_node", _for_node, replace=True)
OmegaConf.register_new_resolver("if_several", _if_several, replace=True)
OmegaConf.register_new_resolver("for_mesh", _for_mesh, replace=True)
OmegaConf.register_new_resolver("hub_name", model_name, replace=True)
OmegaConf.register_new_resolver("hub_shape", model_shape, replace=True)


def allow_imports_from(config_dir: Path | None) -> None:
    for folder in map(str, filter(None, (Path.cwd(), config_dir))):
        if folder not in sys.path:
            sys.path.append(folder)  # last, so that a user's files shadow no library


@contextmanager
def composing(config_dir: Path | None = None) -> Iterator[None]:
    """Starts Hydra, which the functions below need."""
    allow_imports_from(config_dir)
    with initialize_config_dir(str(CONF_DIR), "rlsweep", HYDRA_VERSION):
        # Hydra's own is read anew for each config, and a launch composes many.
        started = time.localtime()
        OmegaConf.register_new_resolver("now", lambda p: time.strftime(p, started), replace=True)
        if config_dir:  # what `hydra.main` does for --config-dir
            loader: Any = GlobalHydra.instance().config_loader()
            search_path = loader.get_search_path()
            search_path.prepend("command-line", f"file://{config_dir}", SearchPathQuery("schema"))
            loader.repository.initialize_sources(search_path)
        yield


def group_options(group: str) -> list[str]:
    return GlobalHydra.instance().config_loader().get_group_options(group)


def compose_config(overrides: Sequence[str], with_hydra: bool = False) -> DictConfig:
    try:
        return compose(CONFIG_NAME, list(overrides), return_hydra_config=with_hydra)
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if "submitit" in option:
            raise InputError(f"{group}: Slurm needs: pip install hydra-submitit-launcher") from None
        if group.startswith("model/"):  # a slash in the value, as in a hub name or a path
            name = f"{group}/{option}".removeprefix("model/")
            advice = f"for a hub model or a folder, use model=hf model.id={name}"
            raise InputError(f"model={name}: is no preset; {advice}") from None
        advice = suggest(option, error.options or group_options(group))
        raise InputError(f"{group}={option}: unknown option; {advice}") from None
    except _CONFIG_ERRORS as error:
        raise InputError(_explain(overrides, error)) from None


def to_point(config: DictConfig) -> Point:
    """Merges into the schemas again, because `+key=` gets any key past Hydra."""
    try:
        values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise explain_value(error) from None
    point = _validated(Point, values, "")
    point.workload = _validated(workload_class(point.workload), point.workload, "workload.")
    is_preset = not any(OmegaConf.is_interpolation(config.model, key) for key in config.model)
    if point.model.id and is_preset and point.model.weights == RANDOM:
        raise InputError(f"model.id={point.model.id}: needs model=hf, not {point.model.name}")
    require_valid(point)
    return point


def explain_value(error: OmegaConfBaseException) -> InputError:
    cause: BaseException | None = error
    while cause := cause.__context__ if cause else None:  # a resolver's own words
        if isinstance(cause, InputError):
            return cause
    return InputError(f"{error.full_key}: {first_line(error)}")


def require_valid(point: Point) -> None:
    with blaming_workload(point):
        point.validate()
    _require_backend(point.workload.backend)


@contextmanager
def blaming_workload(point: Point) -> Iterator[None]:
    """Turns an exception in a workload's code, which may be a user's, into one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"workload={point.workload.name}: its {place.name}() raised {describe(error)} "
            f"({place.filename}:{place.lineno})"
        ) from None


@cache
def _require_backend(package: str) -> None:
    try:
        resolve_name(f"{package}.open_backend")
    except (AttributeError, ImportError, ValueError):
        raise InputError(
            f"workload.backend={package}: is not a backend such as bench.backends.torch"
        ) from None


def workload_class(config: object) -> type[Workload]:
    target = config.get("_target_") if isinstance(config, dict) else None
    try:
        found = resolve_name(str(target))  # Hydra's get_class would log several lines
    except Exception as error:  # importing a user's module can raise anything
        raise InputError(f"workload._target_={target}: {describe(error)}") from None
    if not (isinstance(found, type) and issubclass(found, Workload)):
        raise InputError(f"workload._target_={target}: is not a subclass of Workload")
    return found


def _validated(schema: type[T], values: dict[str, Any], prefix: str) -> T:
    try:
        merged = OmegaConf.merge(OmegaConf.structured(schema), as_literal(values))
        return cast(T, OmegaConf.to_object(merged))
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
    if isinstance(cause, ConfigKeyError) and str(cause.full_key).startswith(f"{key}."):
        return f"{cause.full_key}: unknown key; {_suggest_key(str(cause.full_key), known)}"
    if key in known or _selects_files(override) or override.startswith("+"):
        is_axis = override.startswith(f"{key}=[") and "list" in reason.lower()
        return f"{override}: {reason}" + "; to sweep it, use grid, or -m and a,b" * is_axis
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
