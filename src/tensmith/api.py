"""`compile` and `tune`."""

from __future__ import annotations

from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from tensmith import compiler, sources
from tensmith.errors import InputError
from tensmith.graph import Graph
from tensmith.graph.shapes import Shapes
from tensmith.model import Model
from tensmith.runtime.executable import check_threads
from tensmith.target import Target, get_target

if TYPE_CHECKING:
    from tensmith.sources import Source

PRECISIONS = ("fp32",)


def compile(
    model: Source,
    shapes: Shapes | None = None,
    *,
    target: str | Target = "host",
    threads: int | None = None,
    precision: str = "fp32",
    example_inputs: Any = None,
) -> Model:
    """Compiles a model to native code.

    Args:
        model: The path, bytes or ModelProto of an ONNX model, a Graph, or the name of a model in the zoo.
        shapes: Shapes by input name. A dimension that is not given, or is None, stays open in the compiled model.
        target: The machine to generate code for.
        threads: How many threads one call uses. The default is as many as the process may run.
        precision: The precision of the arithmetic.
        example_inputs: Inputs by position or by name, whose shapes are fixed unless `shapes` says otherwise.
    """
    machine = checked_target(target, threads, precision)
    shapes = sources.wanted_shapes(model, shapes, example_inputs)
    dispatch = copy_context()  # a model that is built only when it runs still gets the configs in force now

    def build(graph: Graph) -> Model:
        return Model(dispatch.copy().run(compiler.compile_graph, graph, machine), threads)

    if isinstance(model, Graph) or not sources.is_onnx(model):
        return build(sources.load_graph(model, shapes))
    from tensmith.specialize import compile_onnx  # loads onnx, which is slow

    return compile_onnx(model, shapes, build, machine, threads)


def checked_target(target: str | Target, threads: int | None, precision: str) -> Target:
    """The target, with defaults to be chosen for this many threads."""
    if precision not in PRECISIONS:
        raise InputError(f"there is no precision {precision!r}; the choices are {', '.join(PRECISIONS)}")
    return get_target(target, None if threads is None else check_threads(threads))
