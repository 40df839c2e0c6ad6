"""Tells apart the things that users pass as a model, and hands each to its frontend."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tensmith.errors import InputError, ModelError
from tensmith.frontends import zoo
from tensmith.frontends.model_files import ModelFiles
from tensmith.graph import Graph
from tensmith.graph.shapes import Shapes, fix_shapes
from tensmith.limits import explaining_limits

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    from tensmith.frontends.onnx import OnnxSource

    Source: TypeAlias = OnnxSource | Graph | Module | ExportedProgram


def _is_module(model: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a module has loaded it
    return torch is not None and isinstance(model, torch.nn.Module)


def _is_torch(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model).endswith(".pt2")
    export = sys.modules.get("torch.export")
    return _is_module(model) or (export is not None and isinstance(model, export.ExportedProgram))


def _import_torch(model: Source, shapes: Shapes, example_inputs: Any = None) -> Graph:
    if not find_spec("torch"):
        raise ModelError("reading a .pt2 file takes PyTorch: pip install 'tensmith[torch]'")
    from tensmith.frontends.torch import import_torch

    return import_torch(model, example_inputs, shapes)


def is_onnx(model: object) -> bool:
    """A file wins over the zoo's model of the same name."""
    if isinstance(model, str | os.PathLike) and os.fsdecode(model).endswith(".tsm"):
        raise ModelError(f"{model} is compiled already. Open it with ts.load, or give the model that it was made from.")
    if _is_torch(model):
        return False
    if isinstance(model, str):
        return os.path.isfile(model)  # noqa: PTH113 (Path raises for a name that is too long)
    if (files := sys.modules.get("tensmith.frontends.onnx.files")) and isinstance(model, files.OnnxFile):
        return True
    onnx = sys.modules.get("onnx")  # slow to load, and whoever has a ModelProto has loaded it
    return isinstance(model, os.PathLike | bytes | ModelFiles) or (
        onnx is not None and isinstance(model, onnx.ModelProto)
    )


def is_in_zoo(model: object) -> bool:
    return isinstance(model, str) and model in zoo.NAMES and not is_onnx(model)


def opened(model: Source) -> Source:
    """The model in a form that may be compiled several times, always from one version of its files."""
    if isinstance(model, Graph):
        return model
    if _is_torch(model):
        return load_graph(model, {})
    if not is_onnx(model):
        return model
    from tensmith.frontends.onnx import read_onnx

    return read_onnx(model)


def load_graph(model: Source, shapes: Shapes, disposable: bool = False) -> Graph:
    """A `disposable` graph is built at most once, which lets the build free an ONNX file's weights as it packs them."""
    if isinstance(model, Graph):
        return fix_shapes(model, shapes)
    if _is_torch(model):
        return fix_shapes(_import_torch(model, shapes), shapes)
    if is_onnx(model):
        from tensmith.frontends.onnx import import_onnx

        return import_onnx(model, shapes, disposable=disposable)
    if not isinstance(model, str):
        raise ModelError(
            "a model is an ONNX file or ModelProto, a PyTorch module or exported program, a Graph or a name from the "
            f"zoo, not {type(model).__name__}"
        )
    if model not in zoo.NAMES:
        raise ModelError(f"{model!r} is neither a file nor a model in the zoo, which has {', '.join(zoo.NAMES)}")
    return zoo.get(model, shapes)


@explaining_limits("read the model")
def graph_of(model: Source, shapes: Shapes | None, example_inputs: Any = None, disposable: bool = False) -> Graph:
    """From the arguments of `compile`, as users give them."""
    return load_graph(*with_shapes(model, shapes, example_inputs), disposable)


def checked_shapes(shapes: Shapes | None) -> dict[str, Sequence[int | str | None]]:
    if not isinstance(shapes, Mapping | None):
        raise InputError(f"shapes must be a dict from an input's name to its shape, not {shapes!r}")
    for name, shape in (shapes or {}).items():
        if not isinstance(shape, tuple | list):
            raise InputError(f"the shape for {name!r} must be a tuple of sizes, not {shape!r}")
    return dict(shapes or {})


def with_shapes(model: Source, shapes: Shapes | None, example_inputs: Any) -> tuple[Source, Shapes]:
    """The shapes of the examples, and `shapes` over them. A PyTorch module is traced on the examples here."""
    shapes = checked_shapes(shapes)
    if _is_module(model):
        return _import_torch(model, shapes, example_inputs), shapes
    if example_inputs is None:
        return model, shapes
    if not isinstance(example_inputs, Mapping):
        examples, names = example_inputs if isinstance(example_inputs, Sequence) else [example_inputs], _names(model)
        if len(examples) != len(names):
            raise InputError(f"example_inputs has {len(examples)} entries, but the model's inputs are {names}")
        example_inputs = dict(zip(names, examples, strict=True))
    try:
        return model, {**{name: tuple(np.shape(x)) for name, x in example_inputs.items()}, **shapes}
    except ValueError as error:
        raise InputError(f"example_inputs must hold arrays: {error}") from None


def _names(model: Source) -> list[str]:
    if isinstance(model, Graph) or not is_onnx(model):
        return [value.name for value in load_graph(model, {}).inputs]
    from tensmith.frontends.onnx import read_onnx
    from tensmith.frontends.onnx.inputs import fed_inputs

    return [info.name for info in fed_inputs(read_onnx(model).model.graph)]
