"""The steps from a graph to an artifact."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tensmith import codegen
from tensmith.codegen.support import support_object
from tensmith.graph import Graph
from tensmith.loops.external import externals_in
from tensmith.loops.ir import Function
from tensmith.loops.printer import format_function
from tensmith.passes import simplify
from tensmith.plan import Plan, make_plan
from tensmith.plan.printer import format_plan
from tensmith.program import Program, entry_points, list_launches, make_program, table_functions
from tensmith.runtime.artifact import Artifact
from tensmith.target import Target

Stage = Literal["graph", "plan", "loops", "llvm", "asm"]


def compile_graph(graph: Graph, target: Target) -> Artifact:
    graph = prepare(graph, target)
    return build(graph, make_plan(graph, target))


def prepare(graph: Graph, target: Target | None = None) -> Graph:
    """The simplified graph, which workloads, node ids and Plans refer to."""
    return simplify(graph, target)


def build(graph: Graph, plan: Plan) -> Artifact:
    """Depends on nothing but the simplified graph and its Plan."""
    program = make_program(graph, plan)
    target, parts = plan.target, _parts(program, plan.target)
    return Artifact(
        target=target,
        inputs=graph.input_specs,
        outputs=graph.output_specs,
        objects=(*parts.data, *codegen.compile_functions(parts.modules, target)),
        support=b"" if target.gpu else support_object(target),
        weights=program.weights.block(),
        arenas=parts.arenas,
        sites=program.sites,
        kernels=program.clocks,
        externals=externals_in(program.kernels),
    )


class _Parts(NamedTuple):
    modules: list[list[Function]]
    arenas: int = 0
    data: tuple[bytes, ...] = ()  # objects that need no compiling


def _parts(program: Program, target: Target) -> _Parts:
    """Each kernel is a module of its own, so that it is cached alone and compiled beside the others.

    A processor runs the program as native entry points, and a GPU as a list of launches.
    """
    if target.gpu:
        launches, kernels = list_launches(program)
        return _Parts([[kernel] for kernel in kernels], data=(launches.to_bytes(),))
    entries, arenas = entry_points(program)
    return _Parts([entries, table_functions(), *([kernel] for kernel in program.kernels)], arenas)


def show(graph: Graph, plan: Plan, stage: Stage) -> str:
    """One stage of the build as text."""
    if stage in ("graph", "plan"):
        return str(graph) if stage == "graph" else format_plan(graph, plan)
    return "\n\n".join(_code(_parts(make_program(graph, plan), plan.target).modules, plan.target, stage))


def _code(modules: list[list[Function]], target: Target, stage: Stage) -> Iterator[str]:
    for module in modules:
        if stage == "loops":
            yield from map(format_function, module)
        else:
            text = codegen.to_llvm(module, target)
            yield text if stage == "llvm" else codegen.assembly(text, target)
