"""The loops whose times give a CPU's costs, as loop IR. `runtime.cost_probes` runs them and does the arithmetic.

Each takes its values from memory and lets its results decide a store, so that LLVM can neither merge nor drop any.
"""

from collections.abc import Callable
from functools import partial

from tensmith.codegen.peak import chains_of, keep, launch, multiply_adds, probe_artifact
from tensmith.dtypes import float32, int32, int64, pointer
from tensmith.errors import TargetError
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer, Register, cases, index_from, local, loop, trace, when
from tensmith.loops.expr import Expr
from tensmith.runtime.cost_probes import INPUTS, CostProbes, Request
from tensmith.runtime.memory import allocate_weights
from tensmith.sym import Dim
from tensmith.target import Costs, Target

_UNROLL = 8
_L1_STEPS = 16  # of an inner loop, whose data stays in L1

# Writes a loop of so many steps over some memory, and gives the units of work in one step.
Body = Callable[[Target, Pointer, Dim], int]


def measure_costs(target: Target, seconds: float = 2.0) -> Costs:
    """The costs of this machine when it runs the target's code on the target's number of cores."""
    return cost_probes(target).measure(seconds)


def cost_probes(target: Target) -> CostProbes:
    """For another machine to run: `device.call(CostProbes.measure, cost_probes(target))`."""
    if target.gpu:
        raise TargetError(f"only a CPU's costs can be measured, and {target.name} is a GPU")
    units: dict[str, int] = {}

    def task(name: str, arguments: Expr, index: Expr, scratch: Expr) -> None:
        units[name] = _BODIES[name](target, *_own_block(Pointer(arguments, int64), index))

    params = {"arguments": pointer, "index": int64, "scratch": pointer}
    tasks = [trace(f"probe_{name}", params, partial(task, name)) for name in _BODIES]
    return CostProbes(probe_artifact(target, tasks, _run, allocate_weights(0), INPUTS), units)


def _run(context: Expr, weights: Expr, inputs: Expr, outputs: Expr) -> None:
    request, _, memory = (Pointer(inputs, int64)[word] for word in range(3))
    probe, steps, launches, tasks, stride = (
        Pointer(e.bitcast(request, pointer), int64)[word] for word in range(len(Request._fields))
    )
    arguments = local(int64, 5)
    for word, value in enumerate([memory, tasks, steps, stride]):
        arguments[word] = value
    for number in cases(index_from(probe), range(len(_BODIES))):
        with loop(index_from(launches, 1)) as turn:
            arguments[4] = turn
            launch(context, f"probe_{list(_BODIES)[number]}", arguments.address, tasks)


def _own_block(arguments: Pointer, index: Expr) -> tuple[Pointer, Dim]:
    """A task's memory and its steps. From one launch to the next, each block moves on to another task."""
    memory, tasks, steps, stride, turn = (arguments[word] for word in range(5))
    block = index_from(index + turn) % index_from(tasks, 1)
    return Pointer(e.bitcast(memory + block * stride, pointer), float32), index_from(steps, 1)


def _clock(target: Target, values: Pointer, steps: Dim) -> int:
    """Each operation waits for the last, and takes one cycle on every CPU. With constants, some would take none."""
    words = values.of(int64)
    total, mask, addend = Register(words[0]), words[1], words[2]
    with loop(steps):
        for _ in range(_UNROLL):
            total.set((total.get() ^ mask) + addend)
    with when(e.equal(total.get(), -1)):
        words[0] = 0
    return 2 * _UNROLL


def _multipliers(target: Target, values: Pointer, steps: Dim) -> int:
    multiply_adds(chains_of(target), target.lanes(float32), values, steps)
    return chains_of(target)


def _latency(target: Target, values: Pointer, steps: Dim) -> int:
    """The chain runs through the addend, as a sum's does."""
    lanes = target.lanes(float32)
    total, left, right = Register(values.load(lanes)), (values + lanes).load(lanes), (values + 2 * lanes).load(lanes)
    with loop(steps):
        for _ in range(_UNROLL):
            total.set(e.fma(left, right, total.get()))
    keep([total], values)
    return _UNROLL


def _sums(values: Pointer, lanes: int, count: int) -> list[Register]:
    return [Register((values + n * lanes).load(lanes)) for n in range(count)]


def _pairs(target: Target, values: Pointer, steps: Dim) -> int:
    """The paired microkernel's tile, which has as many additions as multiply-adds. Both count as units."""
    lanes, vectors = target.lanes(float32), 2
    rows = (target.registers - 2 * vectors - 4) // vectors
    sums = _sums(values, lanes, rows * vectors)
    tile = [sums[m * vectors : (m + 1) * vectors] for m in range(rows)]
    with loop(steps), loop(_L1_STEPS) as step:
        start = values + step * 3 * vectors * lanes

        def right(k: int) -> list[Expr]:
            return [(start + (k * vectors + n) * lanes).load(lanes) for n in range(vectors)]

        def left(m: int, k: int) -> Expr:
            return (start + (3 * vectors + m) * lanes + k).broadcast(lanes)

        firsts, seconds = right(0), right(1)
        for m, row in enumerate(tile):
            x0, x1 = left(m, 0), left(m, 1)
            for w0, w1, total in zip(firsts, seconds, row, strict=True):
                total.set(e.fma(x0 + w1, x1 + w0, total.get()))
        thirds = right(2)
        for m, row in enumerate(tile):
            x2 = left(m, 2)
            for w2, total in zip(thirds, row, strict=True):
                total.set(e.fma(x2, w2, total.get()))
    keep(sums, values)
    return _L1_STEPS * 4 * len(sums)


def _dots(target: Target, values: Pointer, steps: Dim) -> int:
    """A tile of the widest integer dot product."""
    dot = max((dot for dot in target.dots if dot.total == int32), key=lambda dot: dot.depth, default=None)
    if dot is None or dot.intrinsic is None:
        return _multipliers(target, values, steps)
    lanes, vectors, words = target.lanes(int32), 2, values.of(int32)
    sums = _sums(words, lanes, chains_of(target))
    with loop(steps), loop(_L1_STEPS) as step:
        start = words + step * vectors * lanes
        right = [e.bitcast((start + n * lanes).load(lanes), dot.right) for n in range(vectors)]
        for m in range(len(sums) // vectors):
            left = e.bitcast(e.splat(start[(vectors + m) * lanes], lanes), dot.left)
            for vector, total in zip(right, sums[m * vectors :], strict=False):
                if dot.accumulates:
                    total.set(e.intrinsic(dot.intrinsic, int32, lanes, total.get(), left, vector))
                else:
                    total.set(total.get() + e.intrinsic(dot.intrinsic, int32, lanes, left, vector))
    keep(sums, words)
    return _L1_STEPS * len(sums)


def _loads(target: Target, values: Pointer, steps: Dim) -> int:
    """Each multiply-add loads a vector and broadcasts a number, so that the loads set the pace."""
    lanes = target.lanes(float32)
    sums = _sums(values, lanes, chains_of(target))
    with loop(steps), loop(_L1_STEPS) as step:
        start = values + step * lanes
        for n, total in enumerate(sums):
            total.set(e.fma(start[len(sums) * lanes + n], (start + n * lanes).load(lanes), total.get()))
    keep(sums, values)
    return _L1_STEPS * 2 * len(sums)


def _stores(target: Target, values: Pointer, steps: Dim) -> int:
    lanes, count = target.lanes(float32), 2 * _UNROLL
    vector = values.load(lanes)
    with loop(steps), loop(_L1_STEPS) as step:
        for n in range(count):
            (values + (step * count + n) * lanes).store(vector)
    return _L1_STEPS * count


def _shuffles(target: Target, values: Pointer, steps: Dim) -> int:
    """Each interleaves two vectors within groups of four lanes, as a transpose starts by doing."""
    lanes = target.lanes(float32)
    picks = [group + pick for group in range(0, lanes, 4) for pick in (0, lanes, 1, lanes + 1)]
    *vectors, other = _sums(values, lanes, chains_of(target) + 1)
    with loop(steps):
        for vector in vectors:
            vector.set(e.shuffle(vector.get(), other.get(), picks))
    keep(vectors, values)
    return len(vectors)


def _stream(target: Target, values: Pointer, steps: Dim) -> int:
    """Multiplies by each vector once, as a product of one row does with its weights. Units are bytes."""
    lanes = target.lanes(float32)
    factor, sums = values.load(lanes), _sums(values, lanes, _UNROLL)
    with loop(steps) as step:
        for n, total in enumerate(sums):
            total.set(e.fma(factor, (values + (step * _UNROLL + n) * lanes).load(lanes), total.get()))
    keep(sums, values)
    return _UNROLL * target.vector_bytes


def _update(target: Target, values: Pointer, steps: Dim) -> int:
    """Rewrites its block, which leaves it in no other core's cache. Units are bytes."""
    lanes = target.lanes(float32)
    with loop(steps) as step:
        for n in range(_UNROLL):
            place = values + (step * _UNROLL + n) * lanes
            place.store(place.load(lanes) + 1)
    return _UNROLL * target.vector_bytes


def _chase(target: Target, values: Pointer, steps: Dim) -> int:
    """Each load gives the index of the next, so that no prefetcher can hide a cache's latency."""
    words = values.of(int64)
    place = Register(words[0])
    with loop(steps):
        place.set(words[index_from(place.get())])
    with when(e.equal(place.get(), -1)):
        words[0] = 0
    return 1


_BODIES: dict[str, Body] = {
    "clock": _clock,
    "multipliers": _multipliers,
    "latency": _latency,
    "pairs": _pairs,
    "dots": _dots,
    "loads": _loads,
    "stores": _stores,
    "shuffles": _shuffles,
    "stream": _stream,
    "update": _update,
    "chase": _chase,
}
