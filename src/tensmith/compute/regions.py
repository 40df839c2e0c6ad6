"""Boxes of indices, and how they are cut into tiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tensmith import sym
from tensmith.compute.tensor import unflatten
from tensmith.loops.builder import bind, loop
from tensmith.loops.expr import as_expr
from tensmith.sym import Dim, Shape


@dataclass(frozen=True)
class Span:
    """`size` indices from `start`. `most` bounds the size and changes with no loop, so it can size a buffer."""

    start: Dim
    size: Dim
    most: Dim

    @classmethod
    def whole(cls, size: Dim) -> Span:
        return cls(0, size, size)

    @property
    def stop(self) -> Dim:
        return self.start + self.size

    def within(self, size: Dim) -> Span:
        """The part that lies in [0, size). If none does, it is empty and starts within the span or at its end."""
        start = sym.minimum(sym.maximum(self.start, 0), self.stop)
        return Span(start, sym.maximum(sym.minimum(self.stop, size) - start, 0), self.most)


Region = tuple[Span, ...]


def whole(shape: Shape) -> Region:
    return tuple(map(Span.whole, shape))


@dataclass(frozen=True)
class Cut:
    """Cuts a span into pieces of at most about `size` (None: it is not cut) that start at multiples of `granule`.

    The pieces are as even as they can be, so no size has to divide an extent and no piece is a sliver.
    """

    size: Dim | None = None
    granule: int = 1

    def count(self, span: Span) -> Dim:
        if self.size is None or sym.at_most(span.most, self.size):
            return 1 if sym.at_most(1, span.size) else sym.minimum(span.size, 1)
        return sym.ceil_div(sym.ceil_div(span.size, self.granule), self._granules(self.size))

    def _granules(self, size: Dim) -> Dim:
        return sym.maximum(size // self.granule, 1)

    def piece(self, span: Span, number: Dim) -> Span:
        count, units = self.count(span), sym.ceil_div(span.size, self.granule)
        if self.size is None or sym.at_most(count, 1):
            return span
        start, stop = (i * units // count * self.granule for i in (number, number + 1))
        most = sym.ceil_div(units, count) if isinstance(units, int) and isinstance(count, int) else None
        if span.size % self.granule != 0:
            stop = sym.minimum(stop, span.size)
        return Span(
            span.start + start, stop - start, sym.minimum((most or self._granules(self.size)) * self.granule, span.most)
        )


@dataclass(frozen=True)
class Tiling:
    """A Cut for each axis, and the order of the axes from the outermost, which is the one that threads divide."""

    cuts: tuple[Cut, ...]
    order: tuple[int, ...]

    def _counts(self, region: Region) -> list[Dim]:
        return [self.cuts[axis].count(region[axis]) for axis in self.order]

    def _tile(self, region: Region, numbers: Sequence[Dim]) -> Region:
        number = dict(zip(self.order, numbers, strict=True))
        return tuple(
            cut.piece(span, number[axis]) for axis, (cut, span) in enumerate(zip(self.cuts, region, strict=True))
        )

    def count(self, region: Region) -> Dim:
        return sym.product(self._counts(region))

    def tile(self, region: Region, number: Dim) -> Region:
        counts = self._counts(region)
        return self._tile(region, [named(n, count) for n, count in zip(unflatten(number, counts), counts, strict=True)])

    @contextmanager
    def each_tile(self, region: Region) -> Iterator[Region]:
        with ExitStack() as loops:
            yield self._tile(region, [loops.enter_context(loop(count)) for count in self._counts(region)])


def named(number: Dim, count: Dim) -> Dim:
    """`number`, from 0 to `count` - 1, as a symbol of its own, whose bounds are then exact."""
    if sym.at_most(count, 1):
        return 0
    bind(symbol := sym.fresh_symbol("tile", 0, count - 1), as_expr(number))
    return symbol


@contextmanager
def each_index(region: Sequence[Span]) -> Iterator[Shape]:
    with ExitStack() as loops:
        yield tuple(loops.enter_context(loop(span.size, span.start)) for span in region)
