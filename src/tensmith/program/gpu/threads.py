"""Makes a GPU kernel of a launch: `kernel(status, site, scratch, *pointers)`."""

import re
from dataclasses import replace
from functools import partial

from tensmith import sym
from tensmith.dtypes import int32, int64, pointer
from tensmith.kernels.base import Launch, Scratch, require
from tensmith.loops import builder as b
from tensmith.loops import expr as e
from tensmith.loops import ir
from tensmith.loops.builder import Pointer
from tensmith.loops.expr import Expr
from tensmith.runtime.abi import SCRATCH_HEADER, SITE_SHIFT
from tensmith.runtime.gpu.launches import HOST_STATUS, STATUS
from tensmith.target.cuda_driver import MOST_THREADS, Gpu

_PARAMS = {"status": pointer, "site": int64, "scratch": pointer}
_MOST_BLOCKS = 2**31 - 1


def trace_kernel(name: str, launch: Launch, gpu: Gpu) -> tuple[ir.Function, int, int]:
    """The function, without the pointers to its tensors; its blocks; and the bytes of scratch for them all.

    A launch that names no threads was written for a processor. It gets a thread for each task.
    """
    tasks, threads = int(sym.interval(launch.tasks)[1]), launch.threads or ir.WARP
    blocks = tasks if launch.threads else sym.ceil_div(tasks, threads)
    require(0 < threads <= MOST_THREADS, f"a block may have from 1 to {MOST_THREADS} threads, not {threads}")
    require(blocks <= _MOST_BLOCKS, f"a launch may have {_MOST_BLOCKS} blocks, not {blocks}")
    pitch, scratches = sym.fresh_symbol("pitch", 0, 2**40), list[Scratch]()

    def body(status: Expr, site: Expr, scratch: Expr) -> None:
        thread, block = b.thread_index(threads), b.block_index(blocks) if blocks > 1 else 0
        if launch.threads:
            scratches.append(Scratch(scratch))
            launch.body(block, scratches[0])
        elif tasks:
            with b.when(e.less(block * threads + thread, tasks)):
                b.bind(task := sym.fresh_symbol("task", 0, tasks - 1), e.as_expr(block * threads + thread))
                scratches.append(Scratch(e.offset_by(scratch, task * pitch)))
                launch.body(task if tasks > 1 else 0, scratches[0])

    function = b.trace(re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII), _PARAMS, body)
    used = ir.shared_bytes(function)
    require(used <= gpu.shared_bytes, f"a block may have {gpu.shared_bytes} bytes of shared memory, not {used}")
    each = sum(sym.interval(x.size)[1] for x in scratches if x.size != SCRATCH_HEADER)
    block = (ir.Bind(pitch, e.as_expr(each)), *_in_turn(function))
    return replace(function, body=block), blocks, each * tasks


def _in_turn(function: ir.Function) -> ir.Block:
    """The body, made to wait for the launch before it and to report its failures.

    The launches after one that failed still run, on whatever it left. Those that take addresses from data must not.
    """
    status, site, _ = function.params
    words, body = Pointer(status, int64), function.body
    follows_data = any(map(_follows_data, ir.walk(body)))

    def change(x: ir.Statement) -> ir.Block:
        if isinstance(x, ir.Return):
            return (*b.statements(partial(_report, words, e.cast(x.value, int64) | site << SITE_SHIFT)), x)
        if isinstance(x, ir.AwaitLaunch) and follows_data:
            return (x, *b.statements(partial(_stop_if_failed, words)))
        return (x,)

    return ir.rewritten(body if any(isinstance(x, ir.AwaitLaunch) for x in body) else (ir.AwaitLaunch(), *body), change)


def _follows_data(x: ir.Statement) -> bool:
    if isinstance(x, ir.Load | ir.Store):
        return x.spread is not None and e.numbers(x.spread) is None
    return isinstance(x, ir.Bind) and e.as_dim(x.value) is None


def _report(words: Pointer, status: Expr) -> None:
    with b.when(e.equal((words + STATUS).atomic("swap_if", 0, status), 0)):
        Pointer(e.bitcast(words[HOST_STATUS], pointer), int64).store(status)


def _stop_if_failed(words: Pointer) -> None:
    with b.when(~e.equal(words[STATUS], 0)):
        b.return_(e.const(0, int32))
