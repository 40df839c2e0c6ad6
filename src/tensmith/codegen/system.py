"""What generated code asks of the C library and the processor. All that is particular to 64-bit Linux is here."""

from tensmith.dtypes import int32, int64, pointer
from tensmith.loops.builder import Pointer, call, call_void, local, when
from tensmith.loops.expr import Expr, Operand, address_of, as_expr, bitcast, const, equal, select
from tensmith.target import Target

_SIGNAL_SET_WORDS = 16
_CLOCK_MONOTONIC = 1
_SC_PAGESIZE, _SC_PHYS_PAGES = 30, 85
_PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS = 0x3, 0x22
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18
_SIG_SETMASK = 2


def _int(value: int) -> Expr:
    return const(value, int32)


def as_pointer(word: Operand) -> Expr:
    return bitcast(as_expr(word), pointer)


def as_word(address: Expr) -> Expr:
    return bitcast(address, int64)


def words_at(address: Expr) -> Pointer:
    return Pointer(as_pointer(address), int64)


def is_x86(target: Target) -> bool:
    return target.architecture == "x86_64"


def now_ns() -> Expr:
    """Nanoseconds on a clock that never steps back."""
    time = local(int64, 2)
    call("clock_gettime", _int(_CLOCK_MONOTONIC), time.address)
    return time[0] * 1_000_000_000 + time[1]


def physical_memory() -> Expr:
    return call("sysconf", _int(_SC_PHYS_PAGES), result=int64) * call("sysconf", _int(_SC_PAGESIZE), result=int64)


def map_pages(size: Operand) -> Expr:
    """The address of zeroed pages as a word, or 0."""
    flags = _int(_PROT_READ_WRITE), _int(_MAP_PRIVATE_ANONYMOUS)
    address = as_word(call("mmap", as_pointer(0), size, *flags, _int(-1), 0, result=pointer))
    return select(equal(address, -1), 0, address)


def unmap_pages(address: Expr, size: Expr) -> None:
    with when(size > 0):
        call("munmap", as_pointer(address), size)


def prefer_huge_pages(address: Expr, size: Operand) -> None:
    call("madvise", as_pointer(address), size, _int(_MADV_HUGEPAGE))


def zero_in_forked_child(address: Expr, size: Operand) -> None:
    call("madvise", as_pointer(address), size, _int(_MADV_WIPEONFORK))


def start_thread(handle: Pointer, function: str, argument: Expr) -> None:
    """The thread takes no signals, which belong to the program's own threads. It may fail to start."""
    every, before = local(int64, _SIGNAL_SET_WORDS), local(int64, _SIGNAL_SET_WORDS)
    call("sigfillset", every.address)
    call("pthread_sigmask", _int(_SIG_SETMASK), every.address, before.address)
    call("pthread_create", handle.address, as_pointer(0), address_of(function), argument)
    call("pthread_sigmask", _int(_SIG_SETMASK), before.address, as_pointer(0))


def create_semaphore(semaphore: Pointer) -> None:
    call("sem_init", semaphore.address, _int(0), _int(0))


def post(semaphore: Pointer) -> None:
    call("sem_post", semaphore.address)


def wait(semaphore: Pointer) -> None:
    call("sem_wait", semaphore.address)


def yield_core() -> None:
    call("sched_yield")


def pause(target: Target) -> None:
    """Idles for some tens of cycles, leaving the core to its other hardware thread."""
    if is_x86(target):
        call_void("llvm.x86.sse2.pause")
    else:
        call_void("llvm.aarch64.isb", _int(15))  # Arm's `yield` hint does nothing on most cores
