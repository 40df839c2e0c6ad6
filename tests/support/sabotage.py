"""Candidates that fail in every way that one can."""

import os
from dataclasses import replace

import numpy as np
from tunable import changed

from tensmith import autotune, compiler
from tensmith.codegen import compile_modules, to_llvm
from tensmith.codegen.system import words_at
from tensmith.dtypes import pointer
from tensmith.loops.builder import forever, trace
from tensmith.loops.expr import offset_by
from tensmith.runtime import abi

ERRORS = [None, "build", "crash", "crash", "timeout", "wrong", None]


def with_run(artifact, body):
    """The same artifact, but for what its run does."""
    functions = [
        trace(abi.RUN, dict.fromkeys(["context", "weights", "inputs", "outputs"], pointer), lambda x, *_: body(x)),
        trace(abi.SIZES, {"inputs": pointer, "outputs": pointer}, lambda *_: None),
    ]
    return replace(artifact, objects=tuple(compile_modules([to_llvm(functions, artifact.target)], artifact.target)))


def sabotaged(task):
    """Choices for a matmul's task, and a builder that makes them end in ERRORS."""

    def hang(context):
        with forever():
            words_at(context)[abi.Context.SCRATCH] = 0

    good = compiler.build(task.excerpt.graph, task.excerpt.plan(task.default))
    crashing = with_run(good, lambda context: words_at(offset_by(context, 1 << 60)).store(1))
    faulty = {1003: crashing, 1004: with_run(good, hang), 1005: replace(good, weights=np.roll(good.weights, 4))}

    def build(graph, plan):
        rows = max(group.choice.config.get("task_rows", 0) for group in plan.groups())
        if rows == 1001:
            raise ArithmeticError("a bug in a kernel")
        if rows == 1002:
            os.abort()
        return faulty.get(rows) or compiler.build(graph, plan)

    choices = [task.default, *(changed(task.default, task_rows=n) for n in range(1001, 1007))]
    return choices, autotune.LocalBuilder(build_func=build, n_parallel=1)
