"""Where the elements of a stored tensor lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensmith import sym
from tensmith.compute.tensor import Read, Tensor, axes_over, flatten, lookups_in, stored
from tensmith.dtypes import DType
from tensmith.loops.builder import Pointer
from tensmith.loops.expr import Apply
from tensmith.sym import Dim, Shape, Symbol


@dataclass(frozen=True)
class Layout:
    """How a tensor lies in memory. `order` lists the axes from outermost to innermost.

    With `block`, the innermost axis is cut into blocks that long, stored one after another just inside the outermost
    axis: channels-last with a block of 16 is NCHW16c. `pad` spare elements follow each innermost run, to keep runs out
    of each other's cache sets.
    """

    order: tuple[int, ...]
    block: int = 0
    pad: int = 0

    @classmethod
    def row_major(cls, rank: int) -> Layout:
        return cls(tuple(range(rank)))

    @classmethod
    def channels_last(cls, rank: int) -> Layout:
        return cls((0, *range(2, rank), 1))

    def _extents(self, shape: Shape) -> list[Dim]:
        extents = [shape[axis] for axis in self.order]
        if self.block:
            extents = [extents[0], sym.ceil_div(extents[-1], self.block), *extents[1:-1], self.block]
        return [*extents[:-1], extents[-1] + self.pad] if extents else []

    def size(self, shape: Shape) -> Dim:
        return sym.product(self._extents(shape))

    def offset(self, index: Sequence[Dim], shape: Shape) -> Dim:
        digits = [index[axis] for axis in self.order]
        if self.block:
            digits = [digits[0], digits[-1] // self.block, *digits[1:-1], digits[-1] % self.block]
        return flatten(digits, self._extents(shape))

    def is_row_major(self, shape: Shape) -> bool:
        real = [axis for axis in self.order if shape[axis] != 1]
        return real == sorted(real) and not self.block and not self.pad

    def view(self, base: Pointer, shape: Shape) -> View:
        axes = axes_over(shape)
        return View(base, shape, axes, self.offset(index_of(axes), shape))

    def __repr__(self) -> str:
        extras = [f"{name} {value}" for name, value in (("block", self.block), ("pad", self.pad)) if value]
        return " ".join([f"order {','.join(map(str, self.order))}", *extras])


def index_of(axes: Sequence[Symbol]) -> Shape:
    """The axes as an index, in which one of size 1 is simply 0."""
    return tuple(0 if axis.last == 0 else axis for axis in axes)


@dataclass(frozen=True, eq=False)
class View:
    """A logical shape, and the offset from `base` of the element at `axes`."""

    base: Pointer
    shape: Shape
    axes: tuple[Symbol, ...]
    offset: Dim

    @classmethod
    def behind(cls, tensor: Tensor) -> View | None:
        """The view that reads `tensor` in place, if it is only a stored tensor with its indices moved."""
        axes = axes_over(tensor.shape)
        read = tensor[index_of(axes)]
        if isinstance(read, Apply) and read.op == "cast" and read.args[0].dtype == tensor.dtype:
            read = read.args[0]
        if not isinstance(read, Read) or not isinstance(read.source, View) or lookups_in(*read.index):
            return None
        return cls(read.source.base, tensor.shape, axes, read.source.offset_of(read.index))

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    def offset_of(self, index: Sequence[Dim]) -> Dim:
        return sym.substitute(self.offset, dict(zip(self.axes, index, strict=True)))

    def at(self, *index: Dim) -> Pointer:
        return self.base + self.offset_of(index)

    def stride(self, axis: int) -> Dim | None:
        """None if the axis is not evenly spaced."""
        return sym.stride(self.offset, self.axes[axis])

    def is_dense_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.stride(axis) == 1

    def placed_at(self, origin: Shape, shape: Shape) -> View:
        """This memory as the part of a tensor of `shape` that starts at `origin`."""
        axes = axes_over(shape)
        return View(self.base, shape, axes, self.offset_of([a - start for a, start in zip(axes, origin, strict=True)]))

    def tensor(self) -> Tensor:
        return stored(self, self.shape, self.dtype)
