"""Control flow, and operators whose results have sizes that depend on the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensmith import sym
from tensmith.dtypes import bool_, int64
from tensmith.errors import ModelError, UnsupportedError
from tensmith.graph import (
    Graph,
    Kind,
    Op,
    TensorType,
    Value,
    apply,
    apply_many,
    constant,
    known,
    new_size,
    sizes,
    subgraph,
)
from tensmith.graph.builder import once
from tensmith.ops.elementwise import cast
from tensmith.ops.indexing import Concat
from tensmith.ops.views import Reshape, reshape
from tensmith.sym import Dim, Symbol


@dataclass(frozen=True)
class ReadSizes(Op):
    """Binds one symbol to each element of an int64 vector. A value outside its symbol's bounds fails the run."""

    kind = Kind.OPAQUE
    symbols: tuple[Symbol, ...]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return ()


@dataclass(frozen=True)
class NonZero(Op):
    """The row-major positions at which a boolean vector is true."""

    kind = Kind.OPAQUE
    count: Symbol

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(int64, (self.count,))


@dataclass(frozen=True)
class Control(Op):
    """An operator that runs subgraphs. `symbols` are the sizes in `results` that only running them decides."""

    kind = Kind.OPAQUE
    results: tuple[TensorType, ...] = field(repr=False)
    symbols: tuple[Symbol, ...] = field(repr=False)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.results


@dataclass(frozen=True)
class If(Control):
    """Takes the condition, then the inputs of `then`, then those of `otherwise`."""

    then: Graph = field(repr=False)
    otherwise: Graph = field(repr=False)


@dataclass(frozen=True)
class Loop(Control):
    """Takes (most trips, condition, *carried, *captured) and gives (*carried, *stacked).

    The body takes (trip, *carried, *captured) and gives (condition, *carried, *one row of each stacked result).
    """

    body: Graph = field(repr=False)
    carried: int
    trips: Symbol = field(repr=False)


def read_sizes(x: Value, first: int = -(2**63), last: int = 2**63 - 1) -> list[Dim]:
    """The elements of a small integer tensor as sizes: what they fold to, or else symbols bound when it has run."""
    if (elements := known(x)) is not None:
        return [n if isinstance(n, sym.Sym) else int(n) for n in elements.flat]
    if not isinstance(count := x.type.size, int):
        raise UnsupportedError(f"the number of sizes in a tensor of shape {x.shape} is known only at run time")
    if isinstance(x.op, Reshape) and isinstance(x.inputs[0].type.size, int):
        return read_sizes(x.inputs[0], first, last)
    if isinstance(x.op, Concat) and x.op.axis == 0 and all(isinstance(part.type.size, int) for part in x.inputs):
        return [size for part in x.inputs for size in read_sizes(part, first, last)]  # fixed sizes stay fixed
    return list(_bind(cast(reshape(x, [count]), int64), count, first, last))


def rename_size(size: Dim, first: int = 0, last: int = sym.LARGEST) -> Dim:
    """One symbol that stands for a long expression, which every later size and address would otherwise repeat."""
    return size if isinstance(size, int) else _bind(sizes([size]), 1, first, last)[0]


def _bind(x: Value, count: int, first: int, last: int) -> tuple[Symbol, ...]:
    """Reading a tensor again gives the same symbols, so that shapes made from it are known to agree."""

    def bind() -> tuple[Symbol, ...]:
        symbols = tuple(new_size(first, last) for _ in range(count))
        apply_many(ReadSizes(symbols), x)
        return symbols

    return once((ReadSizes, x, first, last), bind) if count else ()


def flat_nonzero(x: Value) -> Value:
    if x.data is not None:
        return constant(np.flatnonzero(x.data), int64)
    return apply(NonZero(new_size()), cast(reshape(x, [x.type.size]), bool_))


def cond(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> list[Value]:
    """Builds only the branch that is taken, if that is known."""
    condition = cast(reshape(condition, ()), bool_)
    if condition.data is not None:
        return list(then() if condition.data else otherwise())
    (first, first_inputs), (second, second_inputs) = subgraph([], then), subgraph([], otherwise)
    if len(first.outputs) != len(second.outputs):
        raise ModelError("the two branches give different numbers of results")
    symbols: list[Symbol] = []
    results = tuple(_either(a.type, b.type, symbols) for a, b in zip(first.outputs, second.outputs, strict=True))
    return list(apply_many(If(results, tuple(symbols), first, second), condition, *first_inputs, *second_inputs))


def loop(trips: Value, condition: Value, initial: Sequence[Value], body: Callable[..., Sequence[Value]]) -> list[Value]:
    """Adds a `Loop`. A carried value may change its sizes from trip to trip; `body` is then called more than once."""

    def checked_body(*params: Value) -> list[Value]:
        again, *rest = body(*params)
        return [cast(reshape(again, ()), bool_), *rest]

    symbols: list[Symbol] = []
    carried, count = [value.type for value in initial], len(initial)
    while True:
        graph, captured = subgraph([TensorType(int64, ()), *carried], checked_body)
        if len(graph.outputs) <= count:
            raise ModelError(f"the body of a loop gives {len(graph.outputs) - 1} results for {count} carried values")
        before = len(symbols)
        carried = [_either(a, b.type, symbols) for a, b in zip(carried, graph.outputs[1:], strict=False)]
        if len(symbols) == before:
            break
    local = {symbol for node in graph.walk() for symbol in node.op.binds} | set(symbols)
    stacked = []
    trips_run = _new_size(symbols)
    for row in graph.outputs[1 + count :]:
        shape = [n if local.isdisjoint(sym.free(n)) else _new_size(symbols) for n in row.shape]
        stacked.append(TensorType(row.dtype, (trips_run, *shape)))
    op = Loop((*carried, *stacked), tuple(symbols), graph, count, trips_run)
    return list(
        apply_many(op, cast(reshape(trips, ()), int64), cast(reshape(condition, ()), bool_), *initial, *captured)
    )


def _new_size(symbols: list[Symbol]) -> Symbol:
    symbols.append(new_size())
    return symbols[-1]


def _either(a: TensorType, b: TensorType, symbols: list[Symbol]) -> TensorType:
    """A type that covers both, with a new symbol wherever their sizes differ."""
    if a.dtype != b.dtype or a.rank != b.rank:
        raise UnsupportedError(f"a value's type or rank depends on control flow: it is {a} or {b}")
    pairs = zip(a.shape, b.shape, strict=True)
    return TensorType(a.dtype, tuple(m if m == n or m in symbols else _new_size(symbols) for m, n in pairs))
