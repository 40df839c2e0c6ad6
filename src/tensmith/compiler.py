"""The steps from a graph to an artifact."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

from tensmith import codegen, progress
from tensmith.codegen.objects import Batch
from tensmith.codegen.support import support_object
from tensmith.dispatch.calibration import Calibration
from tensmith.dispatch.context import with_measured_costs
from tensmith.dispatch.history import ApplyChoices
from tensmith.errors import ConfigError
from tensmith.graph import Graph
from tensmith.graph.collecting import seldom_collecting
from tensmith.loops.external import externals_in
from tensmith.loops.ir import Function
from tensmith.loops.printer import format_function
from tensmith.passes import simplify
from tensmith.plan import Plan, make_plan
from tensmith.plan.printer import format_plan
from tensmith.program import Program, entry_points, list_launches, make_program, table_functions
from tensmith.program.trace_cache import CompilingStore
from tensmith.runtime.artifact import Artifact
from tensmith.target import Target

Stage = Literal["graph", "plan", "loops", "llvm", "asm"]


def compile_graph(
    graph: Graph, target: Target, calibrate: Callable[[Graph], Calibration | None] | None = None
) -> Artifact:
    """`calibrate` is given the simplified graph."""
    progress.report("planning")
    target = with_measured_costs(target, graph.imported)
    graph = prepare(graph, target)
    plan = make_plan(graph, target)
    return build(graph, replace(plan, calibration=calibrate(graph)) if calibrate else plan)


def prepare(graph: Graph, target: Target | None = None) -> Graph:
    """The simplified graph, which workloads, node ids and Plans refer to."""
    return simplify(graph, target)


def rebuild(graph: Graph, plan: Plan) -> Artifact:
    """The build that a Plan describes, from the imported graph. No dispatch context has a say."""
    if plan.model not in ("", graph.imported):
        raise ConfigError("the plan was made for another model")
    with ApplyChoices({}, {answer.place: answer.choice for answer in plan.rewrites}):
        return build(prepare(graph, plan.target), plan)


@seldom_collecting()
def build(graph: Graph, plan: Plan) -> Artifact:
    """Depends on nothing but the simplified graph and its Plan."""
    target = plan.target
    if target.gpu:
        return _build_for_gpu(graph, plan)
    with Batch(target) as batch:
        program = make_program(graph, plan, store := CompilingStore(target, batch))
        entries, arenas = entry_points(program, target)
        for module in (entries, table_functions(target)):
            batch.add(codegen.to_llvm(module, target))
        artifact = _without_code(graph, target, program)  # packs the weights while other processes compile
        support, objects = support_object(target), tuple(dict.fromkeys(batch.objects()))
    return replace(
        artifact,
        objects=objects,
        support=support,
        arenas=arenas,
        externals=tuple(store.externals),
        shared=tuple(program.weights.shared),
    )


def _build_for_gpu(graph: Graph, plan: Plan) -> Artifact:
    """A GPU has a list of launches in the place of entry points."""
    program = make_program(graph, plan)
    launches, kernels = list_launches(program)
    objects = launches.to_bytes(), *codegen.compile_functions([[kernel] for kernel in kernels], plan.target)
    return replace(_without_code(graph, plan.target, program), objects=objects, externals=externals_in(program.kernels))


def _without_code(graph: Graph, target: Target, program: Program) -> Artifact:
    weights = program.weights.block()
    return Artifact(
        target, graph.input_specs, graph.output_specs, (), b"", weights, 0, program.locations, program.clocks,
        in_place=program.in_place, usual_sizes=graph.usual_sizes,
    )  # fmt: skip


def show(graph: Graph, plan: Plan, stage: Stage) -> str:
    """One stage of the build as text."""
    if stage in ("graph", "plan"):
        return str(graph) if stage == "graph" else format_plan(graph, plan)
    return "\n\n".join(_code(_modules(make_program(graph, plan), plan.target), plan.target, stage))


def _modules(program: Program, target: Target) -> list[list[Function]]:
    if target.gpu:
        return [[kernel] for kernel in list_launches(program)[1]]
    return [entry_points(program, target)[0], table_functions(target), *([kernel] for kernel in program.kernels)]


def _code(modules: list[list[Function]], target: Target, stage: Stage) -> Iterator[str]:
    for module in modules:
        if stage == "loops":
            yield from map(format_function, module)
        else:
            text = codegen.to_llvm(module, target)
            yield text if stage == "llvm" else codegen.assembly(text, target)
