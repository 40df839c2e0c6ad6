"""Arithmetic on subnormal floats takes a microcode assist of a hundred cycles on many cores; hot kernels opt out."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensmith.codegen.system import is_x86
from tensmith.dtypes import int32, int64
from tensmith.loops.builder import call, call_void, local, on_leaving
from tensmith.loops.expr import Expr
from tensmith.target import Target

_MXCSR_FLUSH_RESULTS, _MXCSR_FLUSH_OPERANDS = 1 << 15, 1 << 6
_FPCR_FLUSH = 1 << 24


@contextmanager
def flushing_subnormals(target: Target) -> Iterator[None]:
    """Inside, this thread takes subnormal floats of every width as zero; after, it has its own mode back."""
    before = _read_mode(target)
    _write_mode(target, before | (_MXCSR_FLUSH_RESULTS | _MXCSR_FLUSH_OPERANDS if is_x86(target) else _FPCR_FLUSH))
    with on_leaving(lambda: _write_mode(target, before)):
        yield


def _read_mode(target: Target) -> Expr:
    if not is_x86(target):
        return call("llvm.aarch64.get.fpcr", result=int64)
    mode = local(int32, 1)
    call_void("llvm.x86.sse.stmxcsr", mode.address)
    return mode[0]


def _write_mode(target: Target, value: Expr) -> None:
    if is_x86(target):
        mode = local(int32, 1)
        mode[0] = value
        call_void("llvm.x86.sse.ldmxcsr", mode.address)
    else:
        call_void("llvm.aarch64.set.fpcr", value)
