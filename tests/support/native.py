"""Compiles loop IR and runs it on NumPy arrays."""

import ctypes

import numpy as np
import pytest

from tensmith.codegen import compile_modules, to_llvm
from tensmith.dtypes import as_dtype, int64, pointer
from tensmith.loops import builder as B
from tensmith.loops import expr as E
from tensmith.runtime.link import link
from tensmith.target import get_target

_TARGETS = [get_target(name) for name in ("avx512", "avx2", "x86-64", "aarch64")]
RUNNABLE = [target for target in _TARGETS if not target.missing_here()]
HOST = get_target()
each_target = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)


def trace(body, *args, name="main"):
    """`body` gets a Pointer for each array and an int64 for each number."""

    def typed(*variables):
        pairs = zip(variables, args, strict=True)
        body(*(B.Pointer(var, as_dtype(arg.dtype)) if isinstance(arg, np.ndarray) else var for var, arg in pairs))

    params = {f"arg{i}": pointer if isinstance(arg, np.ndarray) else int64 for i, arg in enumerate(args)}
    return B.trace(name, params, typed)


def load(functions, target=HOST):
    """The first of the functions, as something to call with arrays and numbers."""
    library = link(compile_modules([to_llvm(functions, target)], target), [functions[0].name])

    def call(*args):
        native = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * len(args))(library[functions[0].name])
        return native(*(arg.ctypes.data if isinstance(arg, np.ndarray) else arg for arg in args))

    return call


def run(body, *args, target=HOST):
    return load([trace(body, *args)], target)(*args)


def elementwise(functions, *arrays, lanes, target=HOST):
    """For each function of expressions, by name, its result on the arrays, computed `lanes` elements at a time."""
    size = len(arrays[0])
    steps = -(-size // lanes)
    inputs = [np.resize(array, steps * lanes) for array in arrays]
    blanks = [E.Var(as_dtype(array.dtype), lanes, "x") for array in arrays]
    outputs = [np.empty(steps * lanes, function(*blanks).dtype.numpy) for function in functions.values()]

    def body(*pointers):
        with B.loop(steps) as i:
            values = [(source + i * lanes).load(lanes) for source in pointers[: len(inputs)]]
            for function, output in zip(functions.values(), pointers[len(inputs) :], strict=True):
                output[i * lanes] = E.splat(function(*values), lanes)

    run(body, *inputs, *outputs, target=target)
    return {name: output[:size] for name, output in zip(functions, outputs, strict=True)}
