"""Tensmith: an auto-tuning compiler for neural networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tensmith.errors import (
    ConfigError,
    InputError,
    ModelError,
    RecordError,
    RunError,
    TargetError,
    TensmithError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from tensmith import autotune, ops
    from tensmith.api import compile, tune
    from tensmith.frontends import zoo
    from tensmith.graph import Graph, GraphBuilder, constant
    from tensmith.model import Model
    from tensmith.target import Target, get_target

__all__ = [
    "ConfigError", "Graph", "GraphBuilder", "InputError", "Model", "ModelError", "RecordError", "RunError", "Target",
    "TargetError", "TensmithError", "UnsupportedError", "autotune", "compile", "constant", "get_target", "ops",
    "tune", "zoo",
]  # fmt: skip

# Each is imported when it is first asked for, so that a program loads only what it uses.
_MODULES = {"autotune": "autotune", "ops": "ops", "zoo": "frontends.zoo"}
_HOMES = {
    **dict.fromkeys(["compile", "tune"], "api"),
    **dict.fromkeys(["Graph", "GraphBuilder", "constant"], "graph"),
    **dict.fromkeys(["Target", "get_target"], "target"),
    "Model": "model",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
