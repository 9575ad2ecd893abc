"""Points made by changing values in a composed one, which is far quicker than composing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from omegaconf import (
    AnyNode,
    DictConfig,
    IntegerNode,
    ListConfig,
    Node,
    OmegaConf,
    StringNode,
    ValueNode,
)
from omegaconf.errors import OmegaConfBaseException

from bench.core.point import Point
from bench.core.sizes import may_hold_size, read_size
from bench.run.plan.compose import (
    compose_config,
    explain_value,
    require_valid,
    to_point,
    workload_class,
)
from bench.run.plan.private import raw_value
from bench.sweep.setting import Setting

MAX_TEMPLATES = 256


class Templates:
    """Hydra composes once for each shape of settings: all but the plain values of leaves."""

    def __init__(self) -> None:
        self._by_shape: dict[tuple[str, ...], _Template] = {}
        self._not_leaves: set[str] = set()

    def point(self, settings: Sequence[Setting]) -> tuple[Point, list[str]]:
        """Returns the validated point, and the overrides with which Hydra would compose it."""
        template = self._by_shape.get(self._shape(settings))
        if template is None:
            template = _Template(settings)
            keys = [setting.key for setting in settings]
            self._not_leaves |= {
                key
                for index, key in enumerate(keys)
                if not template.is_leaf(key)
                or any(f"{key}.".startswith(f"{later}.") for later in keys[index + 1 :])
            }
            if len(self._by_shape) == MAX_TEMPLATES:
                self._by_shape.popitem()
            self._by_shape[self._shape(settings)] = template
        meant = [template.as_meant(setting) for setting in settings]
        point = template.vary([setting for setting in meant if self._can_vary(setting)])
        return point, [setting.text for setting in meant]

    def _shape(self, settings: Sequence[Setting]) -> tuple[str, ...]:
        return tuple(s.prefix + s.key if self._can_vary(s) else s.text for s in settings)

    def _can_vary(self, setting: Setting) -> bool:
        is_plain = not isinstance(setting.value, list | dict) and "${" not in setting.text
        return is_plain and setting.value != "???" and setting.key not in self._not_leaves


def without_sizes(settings: Sequence[Setting]) -> list[str]:
    """Returns the overrides that compose before it is known which values are sizes."""
    return [
        setting.text
        for setting in settings
        if not may_hold_size(setting.value) or (setting.prefix and isinstance(setting.value, dict))
    ]


class _Template:
    def __init__(self, settings: Sequence[Setting]) -> None:
        self._settings = settings
        config = compose_config([self.as_meant(setting).text for setting in settings])
        self._point = to_point(config)
        # With both schemas, a value is checked and converted as it is set.
        self._config = _typed(config)
        self._interpolated = list(_interpolated_keys(self._config, ""))

    def is_leaf(self, key: str) -> bool:
        is_value = isinstance(_node_at(self._config, key.split(".")), ValueNode)
        return is_value and key != "workload._target_"

    def as_meant(self, setting: Setting) -> Setting:
        """Goes by the key's type: `8k` may be a size, and `0.10` a folder's name."""
        path, text = setting.key.split("."), setting.value_as_text
        is_respelled = setting.value is not None and text != str(setting.value)
        if is_respelled and isinstance(_node_at(self._unsized, path), StringNode):
            return replace(setting, value=text)
        if may_hold_size(setting.value):
            return replace(setting, value=self._sized(setting.value, path))
        return setting

    def vary(self, settings: Sequence[Setting]) -> Point:
        point = self._point
        try:
            for setting in settings:
                OmegaConf.update(self._config, setting.key, setting.value)
            for key in (*(setting.key for setting in settings), *self._interpolated):
                value = OmegaConf.select(self._config, key, throw_on_missing=True)
                value = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
                point = _with(point, key.split("."), value)
        except OmegaConfBaseException as error:
            raise explain_value(error) from None
        require_valid(point)
        return point

    @cached_property
    def _unsized(self) -> DictConfig:
        config = compose_config(without_sizes(self._settings))
        # Only the types matter, and a bad value is reported once it is in its place.
        workload = OmegaConf.to_container(config.workload)
        schema = OmegaConf.structured(workload_class(workload))
        schema.implementations = config.workload.get("implementations", {})
        config.workload = schema
        return config

    def _sized(self, value: Any, path: list[str]) -> Any:
        if isinstance(value, dict):
            return {name: self._sized(item, [*path, str(name)]) for name, item in value.items()}
        if isinstance(value, list):
            return [self._sized(item, path) for item in value]
        size = read_size(value)
        return size if size is not None and self._takes_size(value, path) else value

    def _takes_size(self, value: object, path: list[str]) -> bool:
        node = _node_at(self._unsized, [name for name in path if name != "variants"])
        if isinstance(node, AnyNode) and path[:2] == ["workload", "implementations"]:
            # An entry has no schema, so its default has to tell.
            default, has_unit = raw_value(node), str(value).strip()[-1].isalpha()
            return isinstance(value, str) and (
                type(default) is int or (default is None and has_unit)
            )
        return isinstance(node, IntegerNode)


def _typed(config: DictConfig) -> DictConfig:
    values = cast(dict[str, Any], OmegaConf.to_container(config))
    schema = OmegaConf.structured(Point)
    target = {"_target_": config.workload._target_}
    schema.workload = OmegaConf.structured(workload_class(target))
    return cast(DictConfig, OmegaConf.merge(schema, values))


def _node_at(node: Node | None, path: Sequence[str]) -> Node | None:
    for name in path:
        has_keys = isinstance(node, DictConfig) and isinstance(raw_value(node), dict)
        node = raw_value(node).get(name) if has_keys and node is not None else None
    return node


def _interpolated_keys(config: DictConfig, prefix: str) -> Iterator[str]:
    for name, node in raw_value(config).items():
        if isinstance(node, DictConfig) and isinstance(raw_value(node), dict):
            yield from _interpolated_keys(node, f"{prefix}{name}.")
        elif "${" in str(node if isinstance(node, ListConfig) else raw_value(node)):
            yield f"{prefix}{name}"


def _with(holder: Any, path: Sequence[str], value: object) -> Any:
    """Returns a copy that shares all that is unchanged, so that a long plan stays small."""
    name = path[0]
    old = holder[name] if isinstance(holder, dict) else getattr(holder, name)
    new = _with(old, path[1:], value) if path[1:] else value
    if new is old or (not path[1:] and repr(new) == repr(old)):
        return holder
    return {**holder, name: new} if isinstance(holder, dict) else replace(holder, **{name: new})
