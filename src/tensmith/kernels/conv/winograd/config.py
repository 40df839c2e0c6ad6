"""Winograd's knobs, and the estimate of cycles that picks their defaults."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from tensmith.dtypes import float32
from tensmith.kernels.base import Problem, Space
from tensmith.kernels.conv.direct import ConvKernel
from tensmith.kernels.conv.winograd.geometry import Geometry, rounding, tile_sizes
from tensmith.kernels.gemm.blocking import MEMORY_BYTES, overlapped, register_space, shares, widths
from tensmith.kernels.gemm.kernel import Kind
from tensmith.kernels.gemm.microkernels import Gemm, Microkernel
from tensmith.kernels.gemm.microkernels.int16 import Int16Microkernel
from tensmith.kernels.gemm.tile_shapes import TALLEST_OPEN, Step, best_tile, step_cycles
from tensmith.ops.windows import Conv
from tensmith.sym import ceil_div, round_up

LATE_SPARE_REGISTERS = 6  # for the weights on their way through the transform
_TRANSFORM_CYCLES = 6  # for each position of a tile and vector of channels, most of them spent moving it through L2
# The microkernels that it runs on, and how many times the plain sum's rounding a tile may have on each.
MOST_ROUNDING: dict[Kind, float] = {Microkernel: 20, Int16Microkernel: 8}


@dataclass(frozen=True)
class WinogradConfig:
    tile_height: int  # outputs of one transform
    tile_width: int
    late_weights: bool  # keep the weights at their own size, and transform them in registers as they are used
    rows: int  # of the register tile
    vectors: int
    unroll: int
    prefetch: bool
    task_pixels: int
    task_width: int  # 0 is the image's
    task_channels: int
    by_pixels: bool  # what the threads divide
    microkernel: str = Microkernel.name


def gemm_at_a_position(problem: Problem[Conv]) -> Gemm:
    direct = ConvKernel.gemm(problem)
    return replace(direct, depth=direct.depth * math.prod(problem.op.window.strides), taps=1, reuse=1)


def space(problem: Problem[Conv], default: WinogradConfig) -> Space:
    lanes = problem.target.lanes(float32)
    batch, channels, *image = map(problem.likely, problem.output.shape)
    heights, tile_widths = tile_sizes(problem.op.window)
    registers = register_space(problem.target, 14, ceil_div(channels, lanes), 0)
    return {
        "tile_height": heights,
        "tile_width": tile_widths,
        "late_weights": [False, True],
        "rows": sorted({default.rows, 4, *registers["rows"]}),
        "vectors": sorted({1, *registers["vectors"]}),
        "unroll": registers["unroll"],
        "prefetch": [False, True],
        "task_pixels": shares(batch * math.prod(image), image[-1] if len(image) > 1 else 1, [default.task_pixels]),
        "task_width": widths(image, default.task_width),
        "task_channels": shares(channels, lanes, [default.task_channels]),
        "by_pixels": [False, True],
    }


def fastest(problem: Problem[Conv], kind: Kind) -> tuple[float, WinogradConfig]:
    return _fastest(problem, kind.name, tuple(map(problem.likely, problem.output.shape)))


@lru_cache(1 << 8)
def _fastest(problem: Problem[Conv], microkernel: str, likely_shape: tuple[int, ...]) -> tuple[float, WinogradConfig]:
    """Problems that differ only in their likely sizes are equal, so those are part of the cache's key."""
    gemm, kind = gemm_at_a_position(problem), next(x for x in MOST_ROUNDING if x.name == microkernel)
    window, lateness = problem.op.window, [False, True] if kind is Microkernel else [False]
    tiles = [tile for tile in product(*tile_sizes(window)) if rounding(window, *tile) <= MOST_ROUNDING[kind]]
    estimates = (_estimate(problem, gemm, kind, *tile, late) for tile in tiles for late in lateness)
    return min(estimates, key=lambda estimate: estimate[0])


def _estimate(
    problem: Problem[Conv], gemm: Gemm, kind: Kind, height: int, width: int, late: bool
) -> tuple[float, WinogradConfig]:
    """Cycles, and the config, for a good split of the work with this transform."""
    target, lanes, geometry = problem.target, problem.target.lanes(float32), Geometry(problem, height, width)
    batch, channels, *image = map(problem.likely, problem.output.shape)
    positions, depth, vectors = geometry.positions, geometry.depth, ceil_div(channels, lanes)
    size = kind.operand_size(gemm)
    weights = size * depth * channels * (math.prod(geometry.taps) if late else positions)
    resident = weights <= 0.6 * target.l2
    room = target.l2 // 4 if resident else target.l2 * 5 // 8
    interleaved = math.prod(geometry.window.dilations)
    grid = [batch, *(ceil_div(n, block) for n, block in zip(image, geometry.blocks, strict=True))]
    down, across, parts = _cut(grid, room // (positions * (size * depth + 8 * lanes) * interleaved), target.cores)
    tiles = down * across * interleaved
    rows, columns, step = _register_tile(problem, geometry, tiles, vectors, late, kind.step(gemm))
    repeats = ceil_div(target.cores, parts)  # threads that share a part each transform its input
    phases = math.prod(geometry.window.strides[:-1])
    moving = _TRANSFORM_CYCLES * tiles * (repeats * phases * ceil_div(depth, phases * lanes) + vectors)
    spilling = 1 + 0.4 * max(0, max(t.size for t in geometry.transforms) - 6)  # larger ones overflow the registers
    converting = tiles * repeats * kind.converting_cycles(gemm)
    computing = parts * positions * (step * (kind.summing_cycles(gemm) + 2) + moving * spilling + converting)
    waiting = (1 if resident else 1 + 0.3 * (parts - 1)) * weights / MEMORY_BYTES
    task_pixels = down * across * math.prod(geometry.blocks)
    task_width = 0 if across == grid[-1] or len(image) == 1 else across * geometry.blocks[-1]
    task_channels = channels if resident and parts >= target.cores else columns * lanes
    task = (task_pixels, task_width, task_channels)
    config = WinogradConfig(height, width, late, rows, columns, 2, True, *task, True, kind.name)
    return overlapped(computing / target.cores, waiting), config


def _cut(grid: list[int], most: int, cores: int) -> tuple[int, int, int]:
    """Cuts a grid into even parts of at most about `most` blocks: their lines, their blocks across, and how many."""

    def even(total: int, limit: int, multiple: int = 1) -> int:
        pieces = round_up(ceil_div(total, max(limit, 1)), multiple)
        return ceil_div(total, pieces)

    lines, across = math.prod(grid[:-1]), even(grid[-1], max(most, 4))
    shared = lines * grid[-1] >= 14 * cores
    if lines == 1 and shared:
        across = even(grid[-1], across, cores)
    down = even(lines, most // across, cores if shared else 1)
    return down, across, ceil_div(lines, down) * ceil_div(grid[-1], across)


def _register_tile(
    problem: Problem[Conv], geometry: Geometry, tiles: int, vectors: int, late: bool, step: Step
) -> tuple[int, int, float]:
    """Its rows and vectors, and the cycles for one step of the sum at one position."""
    target, size = problem.target, geometry.transforms[-1].size
    if late:  # bound by loads: one for each product, and the taps once for each row of positions
        rows = max(1, min(tiles, (target.registers - LATE_SPARE_REGISTERS) // size))
        return rows, 1, 0.6 * (tiles + ceil_div(tiles, rows) * math.prod(geometry.taps) / size + 0.5) * vectors
    if all(isinstance(n, int) for n in problem.output.shape):
        shape = best_tile(target, tiles, min(vectors, 4), step=step)
    else:
        shape = best_tile(target, 10 * TALLEST_OPEN, min(vectors, 4), TALLEST_OPEN, step)
    return *shape, step_cycles(target, tiles, vectors, shape)
