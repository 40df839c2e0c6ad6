"""Measures how fast this machine can multiply and add, which is the limit that kernels are held against."""

from functools import partial, reduce
from operator import add

from tensmith.codegen import compile_functions
from tensmith.codegen.emit import to_llvm
from tensmith.codegen.objects import compile_modules
from tensmith.codegen.support import support_object
from tensmith.codegen.system import as_pointer, words_at
from tensmith.dtypes import float32, int64, pointer
from tensmith.loops.builder import Pointer, Register, call, loop, return_, thread_index, trace, when
from tensmith.loops.expr import Expr, address_of, any_lane, fma
from tensmith.runtime import abi
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.gpu.launches import ALIGNMENT, Launch, Launches
from tensmith.runtime.memory import allocate_weights
from tensmith.runtime.probe import Probe
from tensmith.target import Target

_STEPS = 10_000  # about 30 µs a task
_TASKS_PER_THREAD = 32
_GPU_CHAINS, _GPU_THREADS = 16, 1024


def peak_probe(target: Target, threads: int) -> Probe:
    """Code whose rate is the peak in float32 operations a second, two for a multiply-add. Running it takes 50 ms."""
    if target.gpu:
        return _gpu_probe(target, target.gpu.multiprocessors)
    chains = target.registers * 3 // 4  # enough independent sums to hide the latency of each
    lanes, tasks = target.lanes(float32), threads * _TASKS_PER_THREAD
    functions = [
        trace("spin", {"values": pointer, "index": int64, "scratch": pointer}, partial(_spin, chains, lanes)),
        trace(abi.RUN, dict.fromkeys(["context", "weights", "inputs", "outputs"], pointer), partial(_run, tasks)),
        trace(abi.SIZES, {"inputs": pointer, "outputs": pointer}, lambda inputs, outputs: None),
    ]
    objects = tuple(compile_modules([to_llvm(functions, target)], target))
    weights = allocate_weights((chains + 1) * target.vector_bytes)
    weights.view(float32.numpy)[:] = 0.5
    artifact = Artifact(target, (), (), objects, support_object(target), weights, arenas=0, sites=(), kernels=())
    return Probe(artifact, threads, 2 * lanes * chains * _STEPS * tasks)


def measure_peak(target: Target, threads: int) -> float:
    return peak_probe(target, threads).rate()


def _gpu_probe(target: Target, blocks: int) -> Probe:
    def spin(values: Expr) -> None:
        _spin(_GPU_CHAINS, 1, values, values, values)
        thread_index(_GPU_THREADS)

    launch = Launch("spin", 1, blocks, _GPU_THREADS, 0, (("weights", 0),), 0)
    objects = compile_functions([[trace(launch.function, {"values": pointer}, spin)]], target)
    weights = allocate_weights((_GPU_CHAINS + 1) * float32.size)
    weights.view(float32.numpy)[:] = 0.5
    objects.insert(0, Launches(ALIGNMENT, (), (), (launch,)).to_bytes())
    artifact = Artifact(target, (), (), tuple(objects), b"", weights, arenas=0, sites=(), kernels=())
    return Probe(artifact, 1, 2 * _GPU_CHAINS * _STEPS * _GPU_THREADS * blocks)


def _run(tasks: int, context: Expr, weights: Expr, inputs: Expr, outputs: Expr) -> None:
    return_(call(as_pointer(words_at(context)[abi.Context.LAUNCH]), context, address_of("spin"), weights, tasks))


def _spin(chains: int, lanes: int, address: Expr, index: Expr, scratch: Expr) -> None:
    """The values come from memory and the sums decide a store, so that LLVM can neither merge nor drop any."""
    values = Pointer(address, float32)
    factor, *first = ((values + chain * lanes).load(lanes) for chain in range(chains + 1))
    sums = [Register(value) for value in first]
    with loop(_STEPS):
        for total in sums:
            total.set(fma(total.get(), factor, factor))
    with when(any_lane(reduce(add, (total.get() for total in sums)) < 0)):
        values[0] = 0
