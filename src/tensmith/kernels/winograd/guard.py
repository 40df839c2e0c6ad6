"""Finds the pixels for which Winograd's algorithm might break the bound on each output's error.

The transforms mix all of a tile's inputs into each of its outputs, and they cancel only up to their rounding. So a
pixel is refused if its own window holds too little beside its tile: at the edge of a mask, beside a hot pixel, in
sparse data, or near a value that is not finite.

A cell is one position of a tile's input: a pixel, or for a strided window, all the phases of one.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np

from tensmith import sym
from tensmith.compute.regions import Region, Span, each_index
from tensmith.compute.view import Layout, View
from tensmith.dtypes import Array, float32, int32
from tensmith.kernels.base import Scratch
from tensmith.kernels.guards import least_sum
from tensmith.kernels.winograd.fallback import Pixels
from tensmith.kernels.winograd.geometry import Geometry, Tiles
from tensmith.kernels.winograd.sensitivity import sensitivity
from tensmith.kernels.winograd.transforms import LARGEST, Transforms
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer, Register, local, loop, when
from tensmith.loops.expr import Expr
from tensmith.loops.vectors import across_rows
from tensmith.sym import Dim, Shape

_FLOORS = 2
_FEW_REFUSED = 3  # one pixel in so many


class Guard:
    """Its packed form is the fields of a `Sensitivity`, or NaN for weights that do not suit the algorithm."""

    def __init__(self, geometry: Geometry, lanes: int, chain: int) -> None:
        self._geometry, self._lanes, self._chain = geometry, lanes, chain
        window, used = geometry.window, 2 * geometry.depth + 2 * _FLOORS + 1
        self.size = used + -used % lanes
        # A strided window may end within its last cell, whose values then cannot count as terms.
        self._whole_taps = [max(size // stride, 1) for size, stride in zip(window.size, window.strides, strict=True)]

    def pack(self, phased: Array) -> Array:
        taps = np.arange(len(phased)).reshape(self._geometry.taps)[tuple(map(slice, self._whole_taps))]
        packed = np.full(self.size, np.nan, np.float32)
        if found := sensitivity(phased, taps.ravel(), math.prod(self._geometry.window.strides), self._chain):
            packed[: sum(map(len, found))] = np.concatenate(found)
        return packed

    def refuse(self, tiles: Tiles, source: View, packed: Pointer, refused: Pixels, scratch: Scratch) -> None:
        """Lists the pixels of these tiles that might break the bound, or all if those are too many for a gain."""
        cells = (tiles.images, *self._geometry.cells(tiles.space))
        planes = [self._plane(cells, scratch) for _ in range(3)]  # mass, energy, and what is rounded
        unsuitable = e.is_nan(packed.load())
        refused.clear()
        with when(~unsuitable):
            self._measure(cells, source, packed, planes)
            with tiles.each() as (_, image, corner):
                passed = self._passes(packed + 2 * self._geometry.depth, planes, image, corner)
                self._list_failures(passed, tiles, image, corner, refused)
        with when(unsuitable | e.less(refused.total, refused.count * _FEW_REFUSED)):
            refused.add_all()

    def _plane(self, cells: Region, scratch: Scratch) -> View:
        """A number for each cell, with rows of whole vectors."""
        most = (*(span.most for span in cells[:-1]), sym.round_up(cells[-1].most, self._lanes))
        plane = scratch.view(Layout.row_major(len(most)), float32, most)
        return plane.placed_at(tuple(span.start for span in cells), tuple(span.stop for span in cells))

    def _measure(self, cells: Region, source: View, packed: Pointer, planes: Sequence[View]) -> None:
        """Sums each cell over its channels. The lanes of a vector's worth of cells are added up together."""
        *lines, across = cells
        lanes = self._lanes
        sums = [local(float32, lanes, lanes) for _ in range(2)]
        with each_index(lines) as (image, *line), loop(sym.ceil_div(across.size, lanes)) as run:
            first = across.start + run * lanes
            with loop(sym.minimum(across.stop - first, lanes)) as i:
                for place, value in zip(sums, self._cell(source, packed, image, (*line, first + i)), strict=True):
                    (place + i * lanes).store(value)
            mass, energy = (across_rows("add", [(x + i * lanes).load(lanes) for i in range(lanes)]) for x in sums)
            rounded = e.fma(mass * packed[2 * self._geometry.depth + 2 * _FLOORS], mass, energy)
            for plane, value in zip(planes, (mass, energy, rounded), strict=True):
                plane.at(image, *line, first).store(value)

    def _cell(self, source: View, factors: Pointer, image: Dim, cell: Shape) -> tuple[Expr, Expr]:
        geometry, lanes = self._geometry, self._lanes
        mass, energy = (Register(e.const(0, float32, lanes)) for _ in range(2))
        for phase, start, channel, mask in geometry.input_vectors(lanes):
            x = (source.at(image, 0, *geometry.window.position(cell, phase)) + start).load(lanes, mask)
            mass.set(e.fma(abs(x), (factors + channel).load(lanes, mask), mass.get()))
            x = x * (factors + geometry.depth + channel).load(lanes, mask)
            energy.set(e.fma(x, x, energy.get()))
        return mass.get(), energy.get()

    def _passes(self, floors: Pointer, planes: Sequence[View], image: Dim, corner: Shape) -> list[Expr]:
        """For each row of a tile's outputs, a mask of those that keep the bound. NaN passes nowhere."""
        geometry = self._geometry
        windows = list(map(_windows, geometry.transforms, self._whole_taps))
        cells = list(product(*(range(t.size) for t in geometry.transforms)))
        values = ([x.at(image, *geometry.output(corner, at)).load() for at in cells] for x in planes)
        sums, passed = map(_weighted_sums, (windows, windows, [t.spread for t in geometry.transforms]), values), []
        for total, squares, error in zip(*sums, strict=True):
            length, rounding = (e.apply("sqrt", x) for x in (squares, error))
            least = (least_sum(floors[i], floors[_FLOORS + i], total, length) for i in range(_FLOORS))
            passed.append(reduce(Expr.__or__, (rounding <= x for x in least)))
        return passed

    def _list_failures(self, passed: Sequence[Expr], tiles: Tiles, image: Dim, corner: Shape, refused: Pixels) -> None:
        geometry = self._geometry
        with when(e.any_lane(~reduce(Expr.__and__, passed))):
            flags = local(int32, len(passed), LARGEST)
            for row, mask in enumerate(passed):
                (flags + row * LARGEST).store(e.cast(mask, int32))
            with each_index([Span.whole(n) for n in geometry.tile]) as at:
                position = geometry.output(corner, at)
                inside = e.all_of(e.less(i, span.stop) for i, span in zip(position, tiles.space, strict=True))
                with when(inside & e.equal(flags[sum(at[:-1]) * LARGEST + at[-1]], 0)):
                    refused.add((image, *position))


def _windows(transforms: Transforms, taps: int) -> Array:
    """[outputs, cells]: 1 where the output reads the cell."""
    outputs, cells = transforms.spread.shape
    return np.tri(outputs, cells, taps - 1) - np.tri(outputs, cells, -1)


def _weighted_sums(matrices: Sequence[Array], cells: Sequence[Expr]) -> list[Expr]:
    """Applies a matrix along each axis of a grid of numbers. Gives a vector for each row of the result."""
    down, across = (np.ones((1, 1)), *matrices)[-2:]
    columns = [e.const(tuple(np.pad(column, (0, LARGEST - len(column))).tolist()), float32) for column in across.T]
    rows = [_dot(columns, cells[start : start + len(columns)]) for start in range(0, len(cells), len(columns))]
    return [_dot(weights[weights != 0].tolist(), [rows[i] for i in np.flatnonzero(weights)]) for weights in down]


def _dot(weights: Sequence[e.Operand], values: Sequence[Expr]) -> Expr:
    total = values[0] * weights[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        total = e.fma(value, weight, total)
    return total
