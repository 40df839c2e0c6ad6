"""What object detectors need: pooling over regions of an image, and dropping boxes that overlap better ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tensmith import sym
from tensmith.compute.tensor import Tensor, check, lookup, reduce
from tensmith.dtypes import float32, int64
from tensmith.graph import Halves, Kind, Op, Requirement, TensorType, Value, apply
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.ops.arithmetic import add, div, less, maximum, minimum, mul, sub, where
from tensmith.ops.control import flat_nonzero
from tensmith.ops.elementwise import as_value, cast, widen
from tensmith.ops.indexing import concat, gather
from tensmith.ops.interpolation import Tap, blend, clamped
from tensmith.ops.requirements import can_be_sampled, expect_rank, has_shape
from tensmith.ops.sorting import sort_keys
from tensmith.ops.views import narrow, reshape, unsqueeze
from tensmith.runtime.abi import Fault
from tensmith.sym import Dim, Shape

_MOST_SAMPLES = 1 << 12  # along one side of one bin; a region that needs more would keep a run busy for ever


@dataclass(frozen=True)
class OverRegions(Op):
    """Takes [batch, channels, height, width], boxes as (x1, y1, x2, y2), and the image that each box lies in."""

    kind = Kind.REDUCTION
    halves = Halves.COMPUTED
    bins: tuple[int, int]
    scale: float

    def infer(self, x: TensorType, boxes: TensorType, images: TensorType) -> TensorType:
        expect_rank(x, 4, "the images")
        expect_rank(boxes, 2, "the regions")
        return TensorType(x.dtype, (boxes.shape[0], x.shape[1], *self.bins))

    def requires(self, x: TensorType, boxes: TensorType, images: TensorType) -> Iterator[Requirement]:
        yield Requirement(e.less(0, min(self.bins)), f"a region cannot be divided into {self.bins} bins")
        yield from has_shape(boxes, (boxes.shape[0], 4), "the regions")
        yield from has_shape(images, boxes.shape[:1], "the regions' batch indices")
        yield from can_be_sampled(x.shape[2:], boxes.shape[0])

    def edges(self, boxes: Tensor, region: Dim, axis: int) -> tuple[Expr, Expr]:
        return boxes[region, 1 - axis] * self.scale, boxes[region, 3 - axis] * self.scale


def _image(x: Tensor, images: Tensor, region: Dim) -> Dim:
    number = e.cast(images[region], int64)
    return lookup(check(number, e.in_range(number, 0, x.shape[0]), Fault.BAD_INDEX), x.shape[0])


@dataclass(frozen=True)
class RoiAlign(OverRegions):
    """With `samples` of 0, a bin has about one for each pixel. `max` is over each sample's four weighted corners."""

    combine: Literal["add", "max"]
    samples: int
    half_pixel: bool

    def element(self, index: Shape, x: Tensor, boxes: Tensor, images: Tensor) -> Expr:
        image = _image(x, images, index[0])
        starts, steps, counts = zip(*(self._bin(boxes, index, axis) for axis in (0, 1)), strict=True)

        def sample(numbers: Shape) -> Expr:
            positions = (start + step * (2 * k + 1) for start, step, k in zip(starts, steps, numbers, strict=True))
            axes = [_bilinear(position, size) for position, size in zip(positions, x.shape[2:], strict=True)]
            return blend(lambda chosen: x[(image, index[1], *chosen)], axes, self.combine)

        result, count = reduce(self.combine, counts, sample), sym.product(counts)
        return result / sym.maximum(count, 1) if self.combine == "add" else e.select(e.equal(count, 0), 0, result)

    def _bin(self, boxes: Tensor, index: Shape, axis: int) -> tuple[Expr, Expr, Dim]:
        """Where a bin starts, half the distance between its samples, and their number."""
        start, end = self.edges(boxes, index[0], axis)
        width = (end - start if self.half_pixel else e.maximum(end - start, 1)) / self.bins[axis]
        count: Dim = self.samples
        if self.samples <= 0:
            wanted = e.maximum(e.apply("ceil", width), 0)
            wanted = check(wanted, wanted < _MOST_SAMPLES, Fault.BAD_VALUE)
            count = lookup(clamped(wanted, e.as_expr(_MOST_SAMPLES)), _MOST_SAMPLES)
        return start - 0.5 * self.half_pixel + width * index[2 + axis], width / (2 * count), count


def _bilinear(position: Expr, size: Dim) -> list[Tap]:
    """A sample up to one pixel outside the image moves to its edge, and one further out is zero."""
    inside = ~((position < -1) | (position > size))
    position = e.clip(position, 0, size - 1)
    left = e.apply("floor", position)
    pairs = [(left, 1 - (position - left)), (left + 1, position - left)]
    return [Tap(lookup(clamped(at, e.as_expr(size)), size), weight, inside) for at, weight in pairs]


@dataclass(frozen=True)
class RoiPool(OverRegions):
    """The largest pixel in each bin, with the edges rounded to whole pixels. An empty bin gives zero."""

    def element(self, index: Shape, x: Tensor, boxes: Tensor, images: Tensor) -> Expr:
        image = _image(x, images, index[0])
        (top, rows), (left, columns) = (self._bin(boxes, index, axis, x.shape[2 + axis]) for axis in (0, 1))
        largest = reduce("max", [rows, columns], lambda k: x[image, index[1], top + k[0], left + k[1]])
        return e.select(e.equal(rows * columns, 0), 0, largest)

    def _bin(self, boxes: Tensor, index: Shape, axis: int, size: Dim) -> tuple[Dim, Dim]:
        edges = self.edges(boxes, index[0], axis)
        start, end = (e.apply("trunc", e.select(edge < 0, edge - 0.5, edge + 0.5)) for edge in edges)
        width, number = e.maximum(end - start + 1, 1) / self.bins[axis], index[2 + axis]
        first = clamped(e.apply("floor", width * number) + start, e.as_expr(size + 1))
        last = clamped(e.apply("ceil", width * (number + 1)) + start, e.as_expr(size + 1))
        return lookup(first, size + 1), lookup(e.maximum(last - first, 0), size + 1)


@dataclass(frozen=True)
class Suppress(Op):
    """Takes [batch, boxes, 4] as (low, low, high, high), keys of [batch, classes, boxes] and the overlap allowed.

    Each class takes boxes from the lowest key up, passing over those with the highest int32 as their key and those that
    overlap one already taken by more than is allowed. It gives `most` indices, with -1 for any that it could not fill.
    """

    kind = Kind.OPAQUE
    most: Dim

    def infer(self, boxes: TensorType, keys: TensorType, overlap: TensorType) -> TensorType:
        return TensorType(int64, (*keys.shape[:2], self.most))

    def requires(self, boxes: TensorType, keys: TensorType, overlap: TensorType) -> Iterator[Requirement]:
        return has_shape(boxes, (keys.shape[0], keys.shape[2], 4), "the boxes")


def roi_align(
    x: Value, boxes: Value, images: Value, bins: tuple[int, int], scale: float = 1.0, samples: int = 0,
    combine: Literal["add", "max"] = "add", half_pixel: bool = True,
) -> Value:  # fmt: skip
    op = RoiAlign(bins, scale, combine, min(samples, _MOST_SAMPLES), half_pixel)
    return apply(op, x, cast(boxes, x.dtype.arithmetic), images)


def roi_pool(x: Value, boxes: Value, images: Value, bins: tuple[int, int], scale: float = 1.0) -> Value:
    return apply(RoiPool(bins, scale), x, widen(boxes), images)


def non_max_suppression(
    boxes: Value, scores: Value, most: Dim, overlap: Value, least_score: Value | None = None, centred: bool = False
) -> Value:
    """Rows of (image, class, box). A box is two opposite corners, or its centre and its size if `centred`."""
    expect_rank(boxes, 3, "the boxes")
    expect_rank(scores, 3, "the scores")
    boxes, scores = cast(boxes, float32), cast(scores, float32)
    a, b = narrow(boxes, 2, 0, 2), narrow(boxes, 2, 2, boxes.shape[2] - 2)
    corners = [sub(a, mul(b, 0.5)), add(a, mul(b, 0.5))] if centred else [minimum(a, b), maximum(a, b)]
    keys = sort_keys(scores, descending=True)
    if least_score is not None:
        keys = where(less(cast(reshape(least_score, ()), float32), scores), keys, keys.dtype.highest)
    most = sym.clamp(most, 0, scores.shape[2])
    taken = apply(Suppress(most), concat(corners, 2), keys, cast(reshape(overlap, ()), float32))
    slots = flat_nonzero(less(-1, taken))
    row, classes = div(slots, sym.maximum(most, 1)), as_value(sym.maximum(scores.shape[1], 1), int64)
    image = div(row, classes)
    columns = [image, sub(row, mul(image, classes)), gather(reshape(taken, [taken.type.size]), slots)]
    return concat([unsqueeze(column, [1]) for column in columns], 1)
