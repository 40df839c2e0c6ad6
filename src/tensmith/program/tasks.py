"""Traces the kernel of one step of a Plan into task functions. Steps that differ only in their data share them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from tensmith import sym
from tensmith.codegen.subnormals import flushing_subnormals
from tensmith.compute.tensor import Read, Tensor
from tensmith.compute.view import Layout, View
from tensmith.dtypes import DType, int64, pointer
from tensmith.errors import ConfigError
from tensmith.graph import Graph, Node, TensorType, Value
from tensmith.graph.inline import Inliner, is_literal
from tensmith.kernels.base import Access, Kernel, Launch, Operands, Scratch, require
from tensmith.kernels.chain import chained
from tensmith.kernels.generic import computing
from tensmith.loops import ir
from tensmith.loops.builder import Pointer, bind, index_from, trace
from tensmith.loops.expr import Expr, Var
from tensmith.ops.broadcast import broadcast_index
from tensmith.plan import Step
from tensmith.plan.access import channel_scale
from tensmith.plan.planner import kernel_of
from tensmith.program.gpu.threads import in_order, trace_kernel, with_sizes
from tensmith.program.weights import Packing
from tensmith.runtime.abi import SCRATCH_HEADER
from tensmith.sym import Dim, Shape, Symbol
from tensmith.target import Target

Packings = Mapping[tuple[int, int], Packing]


@dataclass(frozen=True)
class Stored:
    """A kernel's argument: the step's value with this number, as it is stored or as a kernel packs it."""

    number: int
    packing: tuple[int, int] | None = None  # the number of that kernel in the step, and of its input


@dataclass(frozen=True, eq=False)
class Temporary:
    type: TensorType


@dataclass(frozen=True)
class Task:
    function: str
    count: Dim
    scratch: Dim
    arguments: tuple[Stored | Temporary, ...]


@dataclass(frozen=True)
class Traced:
    """`sizing` runs before the outputs exist, and leaves the sizes that the operator binds in `found`."""

    sizing: tuple[Task, ...]
    found: Temporary | None
    tasks: tuple[Task, ...]
    sizes: tuple[Symbol, ...]

    def renamed(self, names: Mapping[str, str]) -> Traced:
        first, rest = ([replace(x, function=names[x.function]) for x in part] for part in (self.sizing, self.tasks))
        return replace(self, sizing=tuple(first), tasks=tuple(rest))


class KernelStore:
    """Where traced kernels go. This one keeps them."""

    def __init__(self) -> None:
        self.functions: list[ir.Function] = []

    def obtain(self, description: object, trace: Callable[[], tuple[Traced, Sequence[ir.Function]]]) -> Traced:
        """What `trace` gives follows from `description` and the target alone."""
        traced, functions = trace()
        self.functions += functions
        return traced


class Tracer:
    def __init__(self, target: Target, store: KernelStore) -> None:
        self._target, self._store = target, store
        self._steps: dict[Hashable, tuple[Traced, Packings]] = {}
        self._copies: dict[Hashable, Traced] = {}
        self._names: set[str] = set()

    def step(self, graph: Graph, step: Step, layouts: Mapping[Value, Layout]) -> tuple[Traced, Packings, list[Value]]:
        """The tasks, and the packings and values that their arguments name."""
        nodes = [graph.nodes[i] for i in step.nodes]
        values = list(dict.fromkeys(value for node in nodes for value in node.inputs + node.outputs))
        number = {value: i for i, value in enumerate(values)}
        key = (
            tuple((node.op, *map(number.get, node.inputs)) for node in nodes),
            tuple((x.type, layouts.get(x), _contents(x)) for x in values),
            tuple((str(x.choice), *map(str, x.access), x.nodes.index(x.anchor), len(x.nodes)) for x in step.groups),
            str(step.chain),
        )
        if (found := self._steps.get(key)) is None:
            stages = [kernel_of(graph, self._target, group) for group in step.groups]
            frame = _Frame(self._name(stages[-1].name, key), values, layouts, self._target)
            description = key, [type(kernel) for kernel in stages]
            traced = self._store.obtain(description, lambda: (_trace(graph, step, stages, frame), frame.functions))
            found = self._steps[key] = traced, _packings(stages)
        return *found, values

    def copy(self, value: Value, layout: Layout | None) -> Traced:
        """From value 0 in `layout` to value 1 in row-major order."""
        if (key := (value.type, layout)) not in self._copies:
            source, destination = Value(value.type), Value(value.type)
            layouts = {source: layout} if layout else {}
            frame = _Frame(self._name("copy", key), [source, destination], layouts, self._target)
            self._copies[key] = self._store.obtain(key, lambda: (_trace_copy(frame), frame.functions))
        return self._copies[key]

    def _name(self, stem: str, key: object) -> str:
        """It depends on the kernel alone, so that other models for a GPU find its code in the cache."""
        name = f"{stem}_{xxhash.xxh3_64_hexdigest(repr(key).encode())}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def _packings(stages: Sequence[Kernel[Any, Any]]) -> Packings:
    """The type of the first input picks a product's dot instruction, and so the order of its weights."""
    return {
        (stage, i): Packing(
            (kernel.name, kernel.op, kernel.packing_key(), kernel.problem.inputs[0].dtype, i),
            pack,
            kernel.quantized_packing(),
            kernel.precision,
        )
        for stage, kernel in enumerate(stages)
        for i, pack in kernel.packing().items()
    }


@sym.fresh_names()
def _trace_copy(frame: _Frame) -> Traced:
    source, destination = frame.values
    launch = computing(frame.read(source), frame.view(destination), frame.target)
    sizes = in_order(sym.free(*source.shape))
    return Traced((), None, (frame.task(launch, sizes),), sizes)


@sym.fresh_names()
def _trace(graph: Graph, step: Step, chosen: Sequence[Kernel[Any, Any]], frame: _Frame) -> Traced:
    stages = []
    for stage, (group, kernel) in enumerate(zip(step.groups, chosen, strict=True)):
        anchor, nodes = graph.nodes[group.anchor], [graph.nodes[i] for i in group.nodes]
        operands = frame.operands(stage, kernel, anchor, nodes, stores=group is step.groups[-1])
        stages.append((kernel, _with_access(operands, group.access, anchor, nodes, frame)))
    kernel, operands = stages[-1]
    if step.fused_reduction:
        reduced = [graph.nodes[i] for i in step.fused_reduction.nodes]
        reduction = Inliner(reduced, frame.read)[reduced[-1].output], frame.view(reduced[-1].output)
        stages[-1] = kernel, operands = kernel, replace(operands, fused_reduction=reduction)
    sizes = in_order(frozenset[Symbol]().union(*(graph.nodes[i].symbols for i in step.nodes)))
    before = tuple(size for size in sizes if size not in kernel.op.binds)
    outputs = [Stored(frame.values.index(value)) for value in nodes[-1].outputs]
    sizing = tuple(frame.task(launch, before, outputs) for launch in kernel.sizing_launches(operands))
    launches = [chained(stages, step.chain)] if step.chain else kernel.launches(operands)
    return Traced(sizing, frame.found, tuple(frame.task(launch, sizes) for launch in launches), sizes)


def _with_access(
    operands: Operands, access: Sequence[Access], anchor: Node, nodes: Sequence[Node], frame: _Frame
) -> Operands:
    """If the weights take a factor out of the first input, the kernel is given that input without it."""
    if Access.SCALED not in access:
        return replace(operands, access=access)
    if not (factors := channel_scale(anchor.inputs[0], nodes)):
        raise ConfigError(f"the input of {anchor} has no factor to scale the weights by")
    tensors, shape = Inliner(nodes, frame.read), anchor.inputs[0].shape
    x, factor = (tensors[value] for value in factors)
    origin = (0,) * (len(shape) - 2)
    scale = Tensor(shape[:2], x.dtype, lambda index: factor[broadcast_index((*index, *origin), factor.shape, shape)])
    return replace(operands, inputs=(x, *operands.inputs[1:]), access=access, scale=scale)


def _contents(value: Value) -> Hashable:
    return value.data is not None and (not is_literal(value) or value.data.tobytes())


class _Frame:
    """Gives a kernel pointers to its data, and passes it those that it asks for."""

    def __init__(self, name: str, values: Sequence[Value], layouts: Mapping[Value, Layout], target: Target) -> None:
        self.name, self.values, self.layouts, self.target = name, list(values), layouts, target
        self.pointers: dict[Stored | Temporary, Var] = {}
        self.wanted: list[Stored | Temporary] = []
        self.found: Temporary | None = None
        self.functions: list[ir.Function] = []

    def _pointer(self, argument: Stored | Temporary, dtype: DType, wanted: bool = True) -> Pointer:
        if wanted and argument not in self.wanted:
            self.wanted.append(argument)
        return Pointer(self.pointers.setdefault(argument, Var(pointer, 1, f"p{len(self.pointers)}")), dtype)

    def view(self, value: Value, wanted: bool = True) -> View:
        base = self._pointer(Stored(self.values.index(value)), value.dtype, wanted)
        return self.layouts.get(value, Layout.row_major(value.rank)).view(base, value.shape)

    def read(self, value: Value) -> Tensor:
        """A value that is never read, like a weight that is only used packed, need not be stored."""
        view = self.view(value, wanted=False)

        def element(index: Shape) -> Expr:
            self._pointer(Stored(self.values.index(value)), value.dtype)
            return Read(value.dtype, 1, view, index)

        return Tensor(value.shape, value.dtype, element)

    def temporary(self, type: TensorType) -> View:
        return Layout.row_major(type.rank).view(self._pointer(Temporary(type), type.dtype), type.shape)

    def operands(
        self, stage: int, kernel: Kernel[Any, Any], anchor: Node, nodes: Sequence[Node], stores: bool
    ) -> Operands:
        def epilogue(result: Tensor) -> Tensor:
            return Inliner(nodes, self.read, {anchor.output: result})[nodes[-1].output]

        tensors, packed = Inliner(nodes, self.read), {}
        for i in kernel.packing():
            value = anchor.inputs[i]
            packed[i] = self._pointer(Stored(self.values.index(value), (stage, i)), value.dtype)
        temporaries = list(map(self.temporary, kernel.temporaries()))
        found = Temporary(TensorType(int64, (len(kernel.op.binds),)))
        self.found = found if kernel.op.binds else None
        outputs = [self.view(value) for value in nodes[-1].outputs] if stores else []
        sizes = self._pointer(found, int64, bool(kernel.op.binds))
        return Operands(
            [tensors[x] for x in anchor.inputs], outputs, packed, temporaries, sizes, epilogue, self.temporary
        )

    def task(self, launch: Launch, sizes: Sequence[Symbol], missing: Sequence[Stored] = ()) -> Task:
        name = f"{self.name}_{len(self.functions) + 1}"
        if self.target.gpu:
            function, blocks, room = trace_kernel(name, launch, self.target.gpu)
            arguments = tuple(argument for argument in self.wanted if argument not in missing)
            function = replace(function, params=(*function.params, *map(self.pointers.__getitem__, arguments)))
            self.functions.append(with_sizes(function, sizes, blocks) if sizes else function)
            return Task(function.name, blocks, room, arguments)
        require(not launch.threads, f"a kernel that is bound to a GPU's threads cannot run on {self.target.name}")
        scratches: list[Scratch] = []

        def body(arguments: Expr, number: Expr, scratch: Expr) -> None:
            for position, size in enumerate(sizes):
                bind(size, Pointer(arguments, int64)[position])
            scratches.append(Scratch(scratch))
            with flushing_subnormals(self.target) if self.target.flush_subnormals else nullcontext():
                launch.body(0 if launch.tasks == 1 else index_from(number, 0, launch.tasks - 1), scratches[0])

        function = trace(name, {"arguments": pointer, "task": int64, "scratch": pointer}, body)
        arguments = tuple(argument for argument in self.wanted if argument not in missing)
        words = Pointer(function.params[0], pointer, len(sizes))
        loads = tuple(ir.Load(self.pointers[argument], words + i) for i, argument in enumerate(arguments))
        scratch = scratches[0].size if scratches[0].size != SCRATCH_HEADER else 0
        self.functions.append(replace(function, body=loads + function.body))
        return Task(name, launch.tasks, scratch, arguments)
