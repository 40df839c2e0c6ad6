"""The kernels that copy a GPU's inputs from the caller's memory, and its outputs to it.

They take a few microseconds less than the driver's own copies, for each array, and are part of the CUDA graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tensmith.dtypes import int32, int64, pointer, uint8
from tensmith.loops import builder as b
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer
from tensmith.loops.expr import Expr
from tensmith.loops.ir import WARP, Function
from tensmith.runtime.gpu.launches import TABLE
from tensmith.sym import Dim, ceil_div

_THREADS = 256
_PIECE = 16  # bytes for each thread
_FARTHEST = 2**58  # pieces between two addresses


class Port(NamedTuple):
    word: int  # of the table, that holds the caller's address
    offset: int  # in the block
    size: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.size, _PIECE * _THREADS)


def table_copy(ports: int) -> tuple[Function, int]:
    """`kernel(host, block)`, and its blocks. Reads of host memory take turns, so only this kernel reads the table."""
    blocks = ports // WARP + 1

    def body(host: Expr, block: Expr) -> None:
        port = b.block_index(blocks) * WARP + b.thread_index(WARP)
        b.await_launch()
        with b.when(e.less(port, ports)):
            Pointer(block, int64)[TABLE + port] = Pointer(host, int64)[TABLE + port]

    return b.trace("copy_table", {"host": pointer, "block": pointer}, body), blocks


def transfer(ports: Sequence[Port], inwards: bool) -> tuple[Function, int]:
    """`kernel(block)`, and its blocks."""
    blocks = sum(port.blocks for port in ports)

    def body(block: Expr) -> None:
        thread, number, start = b.thread_index(_THREADS), b.block_index(blocks), 0
        b.await_launch()
        for port in ports:
            with b.when(e.in_range(number, start, start + port.blocks)):
                _copy(block, Pointer(block, int64)[port.word], port, (number - start) * _THREADS + thread, inwards)
            start += port.blocks

    return b.trace("send" if inwards else "receive", {"block": pointer}, body), blocks


def _copy(block: Expr, address: Expr, port: Port, piece: Dim, inwards: bool) -> None:
    def move(ours: Pointer, theirs: Pointer, lanes: int) -> None:
        source, destination = (theirs, ours) if inwards else (ours, theirs)
        destination.store(source.load(lanes))

    ours, lanes = Pointer(block, uint8, port.offset + piece * _PIECE), _PIECE // int32.size
    with b.when(e.equal(address & _PIECE - 1, 0) & e.less(piece, port.size // _PIECE)):
        # As a whole number of pieces from the block, which shows that it is aligned.
        distance = b.index_from(address - e.bitcast(block, int64) >> 4, -_FARTHEST, _FARTHEST)
        whole = Pointer(block, int32, piece * lanes)
        move(whole + port.offset // int32.size, whole + distance * lanes, lanes)
    with b.otherwise(), b.loop(_PIECE) as byte, b.when(e.less(piece * _PIECE + byte, port.size)):
        move(ours + byte, Pointer(e.bitcast(address, pointer), uint8, piece * _PIECE + byte), 1)
