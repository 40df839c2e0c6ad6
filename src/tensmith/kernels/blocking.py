"""Defaults and search spaces that the products share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensmith.dispatch.workload import Knob
from tensmith.dtypes import float32
from tensmith.kernels.base import O, Problem
from tensmith.kernels.contraction import tile_shapes
from tensmith.target import Dot, Target

MEMORY_BYTES = 12  # that arrive from main memory in a cycle, for all cores together
_TASKS_PER_CORE = 8  # enough for a core that is late or slow to be made up for
_SMALLEST_TASK = 1 << 16  # multiply-adds
_PAIRED_ROWS = 64  # the fewest in a task of a paired product
_ALONE = 1 << 19  # multiply-adds, about 4 µs, that one core does sooner than several can share their data
_SCALING_STEPS, _MEASURING_CYCLES = 4, 16
_LONGEST_EXACT_SUM = 1 << 16


@dataclass(frozen=True)
class Precision:
    """What defaults need to know of the type that a product's operands are multiplied in."""

    size: int  # bytes
    longest_sum: int  # terms in one chain of additions; rounding errors grow with its length
    scaled: bool = False  # each block of a row is measured before it is converted, and each tap's sums are converted

    def depth_block(self, target: Target, depth: int, taps: int, width: int) -> int:
        """A block of weights and the one being prefetched leave most of L2 to the left operand."""
        in_cache = target.l2 // 5 // (self.size * width) // taps
        most = max(16, min(in_cache, self.longest_sum // (1 if self.scaled else taps)))
        return 0 if depth <= most else most

    def summing_cycles(self, depth: int) -> float:
        """For a vector of sums, in units of a float32 step."""
        return depth * self.size / 4 + self.scaled * _SCALING_STEPS * -(-depth // self.longest_sum)

    def converting_cycles(self, target: Target, depth: int) -> float:
        """For a row of the left operand."""
        vectors = -(-depth // target.lanes(float32))
        if self.scaled:
            return 2 * vectors + _MEASURING_CYCLES * -(-depth // self.longest_sum)
        return 0 if self.size == float32.size else vectors + 1


PRECISIONS = {"fp32": Precision(4, 256), "bf16": Precision(2, 2048), "int16": Precision(2, 512, scaled=True)}
FP32 = PRECISIONS["fp32"]


def precision_of(problem: Problem[Any], name: str) -> Precision:
    """That of this name, unless the operands are integers, whose sums are exact at any length."""
    left = problem.inputs[0].dtype
    return Precision(left.size, _LONGEST_EXACT_SUM) if left.is_integer else PRECISIONS[name]


def sparing_registers(problem: Problem[O], dot: Dot) -> Problem[O]:
    """For choosing a tile: a dot that leaves the adding to another instruction needs a register, as no FMA does."""
    fused = dot.accumulates and (dot.intrinsic is not None or dot.total.is_float)
    return problem if fused else replace(problem, target=replace(problem.target, has_fma=False))


def direct_cycles(target: Target, precision: Precision, rows: int, columns: int, depth: int, taps: int) -> float:
    """An estimate for a whole product, whose weights come from main memory."""
    summing = taps * precision.summing_cycles(depth) * -(-columns // target.lanes(float32)) / 2
    computing = rows * (summing + precision.converting_cycles(target, depth)) / target.cores
    return overlapped(computing, precision.size * taps * depth * columns / MEMORY_BYTES)


@dataclass(frozen=True)
class Split:
    """The size of a task, and whether threads divide the rows or else the columns."""

    rows: int
    columns: int
    by_rows: bool


def split_product(
    target: Target, rows: int, columns: int, depth: int, taps: int, tile: tuple[int, int], size: int, paired: bool
) -> Split:
    """Each core keeps the smaller operand whole and takes its share of the larger. `tile` is in elements of `size`."""
    left, right = size * rows * depth, size * columns * depth * taps
    if rows * columns * depth * taps <= _ALONE and right <= target.l2 // 4:
        return Split(rows, columns, True)
    tasks = max(1, min(target.cores * _TASKS_PER_CORE, rows * columns * depth * taps // _SMALLEST_TASK))
    by_rows = right <= 2 * left + 4 * rows * columns and rows >= tile[0] * target.cores
    if by_rows and right <= target.l2 // 3:
        if paired:  # it reads weights 1.5 times as fast, so each fetch from L2 must serve more rows
            tasks = min(tasks, target.cores * max(1, rows // (_PAIRED_ROWS * target.cores)))
        in_cache = max(tile[0], target.l2 // (3 if paired else 8) // (4 * depth))
        return Split(min(in_cache, max(tile[0], -(-rows // tasks))), columns, True)
    blocks = -(-left // int(target.l2 * (0.8 if paired else 0.5)))
    panels = -(-columns // tile[1])
    uneven = panels % target.cores != 0 and panels < 4 * target.cores
    if by_rows or uneven or (paired and blocks > 1):  # two threads that share a block would both convert it
        blocks = -(-blocks // target.cores) * target.cores
    idle = -(-target.cores // panels) if tasks >= target.cores else 1  # too few panels to go round
    blocks = min(blocks, max(min(idle, rows), rows // (2 * tile[0])))
    return Split(-(-rows // blocks), tile[1] * max(1, panels * blocks // (2 * tasks)), by_rows or blocks > 1)


def dot_for(problem: Problem[Any]) -> Dot:
    """A right operand that is constant, or of integers, can be interleaved as a dot instruction wants it."""
    types = (problem.inputs[0].dtype, problem.inputs[1].dtype, problem.output.dtype)
    return problem.target.dot(*types) if problem.constant[1] or types[1].is_integer else Dot(*types)


def register_space(target: Target, rows: int, vectors: int, depth: int) -> dict[str, list[Knob]]:
    shapes = [(m, n) for m, n in tile_shapes(target) if n <= vectors and m <= rows]
    useful = [(m, n) for m, n in shapes if 2 * m * n >= max(m * n for m, n in shapes)]
    return {
        "rows": sorted({m for m, _ in useful}),
        "vectors": sorted({n for _, n in useful}),
        "depth": [*(block for block in (32, 64, 128, 192, 256, 384, 512, 768, 1024) if block < depth), 0],
        "unroll": [1, 2, 4],
        "prefetch": [False, True],
    }


def shares(extent: int, least: int = 1, also: Iterable[int] = ()) -> list[Knob]:
    """Sizes that cut `extent` into an even or a small number of pieces."""
    counts = (1, 2, 3, 4, 6, 8, 12, 14, 16, 24, 28, 32, 48, 56, 64, 96, 128, 256, 512)
    return sorted({-(-extent // count // least) * least for count in counts} | set(also))


def overlapped(computing: float, waiting: float) -> float:
    """The cycles of a kernel that prefetches: mostly the greater of its arithmetic and its memory traffic."""
    return max(computing, waiting) + 0.5 * min(computing, waiting)


def widths(image: Sequence[int], default: int) -> list[Knob]:
    """For a task's part of a row of the image. 0 is all of it, and a signal has no rows to cut."""
    options = [n for n in (28, 56, 112) if 2 * n <= image[-1] and len(image) > 1]
    return [*sorted({default, *options} - {0}), 0]
