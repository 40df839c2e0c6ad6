"""The right operand in panels, as a microkernel reads it: packed while compiling, or by a thread as it runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tensmith import sym
from tensmith.compute.regions import Cut, Span
from tensmith.compute.schedule import fill
from tensmith.compute.tensor import Tensor
from tensmith.compute.view import Layout, View
from tensmith.kernels.base import Scratch
from tensmith.kernels.gemm.microkernels.base import Microkernel, scale_vector
from tensmith.kernels.gemm.tile import repeated
from tensmith.kernels.interleaving import in_words
from tensmith.loops.builder import Pointer, loop
from tensmith.loops.expr import Expr
from tensmith.loops.vectors import vector_steps
from tensmith.sym import Dim


@dataclass(frozen=True)
class Right:
    """`at(first column of a panel, block, tap)` and, `step` further on each, that block's rows."""

    at: Callable[[Dim, Dim, Dim], Pointer]
    step: Dim
    streamed: bool = False  # the next block follows in memory, and may have to come from far away
    masked: bool = False  # nothing may be read past the last column
    unpack: Callable[[Pointer, Dim, int], Expr] | None = None  # in place of a load: (what `at` gave, row, vector)
    fetch: Callable[[Span, Dim], None] | None = None  # (a panel's columns, block) puts that block where `at` says
    source: View | None = None  # what `fetch` reads, if that can be prefetched
    packed: Pointer | None = None  # all of it, as `Microkernel.converter` takes it
    streams: int = 1  # with more, a tile of one row reads so many parts of a block at once, and does not prefetch


def prepacked(micro: Microkernel, packed: Pointer, taps: Dim, streamed: bool) -> Right:
    """From what `micro.pack` gave."""
    weights = micro.panels(packed)

    def at(column: Dim, block: Dim, tap: Dim) -> Pointer:
        return weights + ((column // micro.width * micro.blocks + block) * taps + tap) * micro.segment * micro.width

    return Right(at, 0, unpack=micro.unpack) if micro.unpacks else Right(at, micro.width, streamed, packed=packed)


def scaled(micro: Microkernel, weights: Pointer, scale: Tensor, image: Dim, columns: Span, scratch: Scratch) -> Right:
    """Packed weights of one tap, times `scale[image]` along the depth. A thread keeps them for its next task."""
    size = micro.packed_size(1, micro.width)
    copy, first = scratch.take(weights.dtype, micro.packed_size(1, columns.most)), columns.start // micro.width * size
    held = scratch.unless_held(image, columns.start)
    group = micro.dot.depth
    with held, loop(sym.ceil_div(columns.size, micro.width)) as panel:
        for k, active in vector_steps(micro.depth, group):
            factor = repeated(scale_vector(scale, image, k, group, active), group * micro.lanes)
            for column in range(0, micro.width, micro.lanes):
                offset = panel * size + k * micro.width + column * group
                (copy + offset).store((weights + first + offset).load(group * micro.lanes) * factor)
    return prepacked(micro, copy + -first, 1, streamed=False)


def staged(micro: Microkernel, right: Tensor, columns: Span, scratch: Scratch, *key: Dim) -> Right:
    """Packs columns of [taps, depth, columns] at run time, unless this thread has them from its last task."""
    words, taps = in_words(right, 1, micro.dot.depth), right.shape[0]
    panels = prepacked(micro, packed := scratch.take(right.dtype, micro.packed_size(taps, columns.most)), taps, False)
    with scratch.unless_held(columns.start, *key):
        with loop(sym.ceil_div(columns.size, micro.width)) as panel, loop(micro.blocks) as block:
            first = panel * micro.width
            span = Span(columns.start + first, sym.minimum(columns.size - first, micro.width), micro.width)
            _pack_block(micro, words, panels.at(first, block, 0), span, block)
        micro.finish_packing(packed, columns.size)
    return replace(panels, at=lambda column, block, tap: panels.at(column - columns.start, block, tap))


def fetched(micro: Microkernel, right: Tensor, scratch: Scratch) -> Right:
    """Packs one block of [taps, depth, columns] just before it is used, so that it never leaves the cache."""
    words = in_words(right, 1, micro.dot.depth)
    panel = scratch.take(right.dtype, words.shape[0] * micro.block * micro.width)
    fetch = partial(_pack_block, micro, words, panel)
    view = View.behind(right)
    strides = {view.stride(1), view.stride(2)} if view else set()
    source = view if 1 in strides and None not in strides else None
    return Right(lambda _, __, tap: panel + tap * micro.block * micro.width, micro.width, fetch=fetch, source=source)


def _pack_block(micro: Microkernel, words: Tensor, panel: Pointer, columns: Span, block: Dim) -> None:
    (taps, all_steps, _), most = words.shape, micro.block // micro.dot.depth
    steps = Span(block * most, all_steps if micro.blocks == 1 else sym.minimum(all_steps - block * most, most), most)
    view = Layout.row_major(3).view(panel.of(words.dtype), (taps, steps.most, micro.width))
    placed = view.placed_at((0, steps.start, columns.start), words.shape)
    source = View.behind(words)
    # The columns of a transposed operand lie far apart, and the hardware follows only a few such streams.
    cut = Cut(micro.lanes, micro.lanes) if source and source.stride(1) == 1 else Cut()
    with loop(cut.count(columns)) as number:
        fill(words, placed, (Span.whole(taps), steps, cut.piece(columns, number)), micro.lanes)
