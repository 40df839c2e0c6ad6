"""Artifacts written straight in loop IR, to test the runtime and the pool without the compiler."""

from functools import cache

import numpy as np

from tensmith.codegen import compile_modules, to_llvm
from tensmith.codegen.support import support_object
from tensmith.codegen.system import as_pointer, words_at
from tensmith.dtypes import int64, pointer
from tensmith.loops.builder import call, trace
from tensmith.loops.expr import address_of
from tensmith.runtime import abi
from tensmith.runtime.abi import Context
from tensmith.runtime.artifact import Artifact, KernelInfo
from tensmith.runtime.memory import allocate_weights
from tensmith.target import get_target

TASK = {"arguments": pointer, "index": int64, "scratch": pointer}


@cache
def support():
    return support_object(get_target())


def artifact_of(inputs, outputs, run, sizes, tasks=(), weights=(), arenas=2, sites=("the start",), kernels=()):
    """`run(context, weights, inputs, outputs)` and `sizes(inputs, outputs)` get pointers to words."""
    target = get_target()
    run_params = dict.fromkeys(["context", "weights", "inputs", "outputs"], pointer)
    functions = [
        trace(abi.RUN, run_params, lambda *args: run(*map(words_at, args))),
        trace(abi.SIZES, {"inputs": pointer, "outputs": pointer}, lambda *args: sizes(*map(words_at, args))),
        *(trace(task.__name__, TASK, task) for task in tasks),
    ]
    data = np.array(weights, np.float32).view(np.uint8)
    packed = allocate_weights(data.size)
    packed[:] = data
    objects = tuple(compile_modules([to_llvm(functions, target)], target))
    infos = tuple(KernelInfo(name, (), "", "default") for name in kernels)
    return Artifact(target, tuple(inputs), tuple(outputs), objects, support(), packed, arenas, tuple(sites), infos)


def launch(context, task, arguments, count):
    return call(
        as_pointer(context[Context.LAUNCH]), context.address, address_of(task.__name__), arguments.address, count
    )


def reserve(context, arena, size, keep=0):
    """The arena's address as a word."""
    return call(as_pointer(context[Context.RESERVE]), context.address, arena, size, keep, result=int64)
