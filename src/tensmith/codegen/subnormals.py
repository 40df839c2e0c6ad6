"""A thread's mode for subnormal floats. Arithmetic on them takes a microcode assist of a hundred cycles on many cores.

Models keep them, whatever mode they are called in, unless their target has `flush_subnormals`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tensmith.codegen.system import is_x86
from tensmith.dtypes import int32, int64
from tensmith.loops.builder import call, call_void, local, on_leaving, when
from tensmith.loops.expr import Expr, equal
from tensmith.target import Target

_MXCSR_FLUSH_RESULTS, _MXCSR_FLUSH_OPERANDS = 1 << 15, 1 << 6
_FPCR_FLUSH = 1 << 24


@contextmanager
def flushing_subnormals(target: Target) -> Iterator[None]:
    """Inside, this thread takes subnormal floats of every width as zero; after, it has its own mode back."""
    before = _read_mode(target)
    _write_mode(target, before | _flush_bits(target))
    with on_leaving(lambda: _write_mode(target, before)):
        yield


@contextmanager
def keeping_subnormals(target: Target) -> Iterator[None]:
    """Inside, this thread keeps them. Merely loading a library that was built with -ffast-math can have it flush."""
    before = _read_mode(target)

    def write_if_flushing(mode: Expr) -> None:
        with when(~equal(before & _flush_bits(target), 0)):  # a write costs more than the test
            _write_mode(target, mode)

    write_if_flushing(before & ~_flush_bits(target))
    with on_leaving(lambda: write_if_flushing(before)):
        yield


def _flush_bits(target: Target) -> int:
    return _MXCSR_FLUSH_RESULTS | _MXCSR_FLUSH_OPERANDS if is_x86(target) else _FPCR_FLUSH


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
