"""The private parts of Hydra and OmegaConf that the harness uses. pyproject.toml pins both."""

from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.utils import get_args_parser
from omegaconf import Node

__all__ = ["Callbacks", "get_args_parser", "raw_value"]


def raw_value(node: Node) -> Any:
    """Returns a node's content unresolved: a value, an interpolation's text, or child nodes."""
    return node._value()
