"""Matrix products and convolutions as the one contraction. A convolution's left matrix is implicit, never stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple

import numpy as np

from tensmith.compute.tensor import Tensor, flatten, unflatten
from tensmith.compute.view import Layout
from tensmith.dtypes import Array
from tensmith.kernels.base import Launch, O, Operands, Problem, Space, require
from tensmith.kernels.gpu import estimate
from tensmith.kernels.gpu.base import GpuKernel, fixed, gpu_of, is_plain
from tensmith.kernels.gpu.estimate import Gather
from tensmith.kernels.gpu.gemm import Contraction
from tensmith.kernels.gpu.staging import Matrices, Packed, pack
from tensmith.kernels.gpu.tiles import QUAD, Sizes, TileConfig, Tiles
from tensmith.loops import builder as b
from tensmith.loops import expr as e
from tensmith.ops.broadcast import broadcast_index
from tensmith.ops.products import Matmul
from tensmith.ops.windows import Conv
from tensmith.sym import Dim, Shape


class TiledProduct(GpuKernel[O, TileConfig]):
    single_epilogue = True

    def __init__(self, problem: Problem[O], config: TileConfig) -> None:
        super().__init__(problem, config)
        require(min(astuple(config)) > 0, "every knob must be positive")
        self.tiles = Tiles(self.sizes(problem), config, self.precision == "bf16", problem.constant[1])
        for message, holds in self.tiles.limits(gpu_of(self.target)).items():
            require(holds, message)

    @classmethod
    def sizes(cls, problem: Problem[O]) -> Sizes:
        raise NotImplementedError

    @classmethod
    def gather(cls, problem: Problem[O]) -> Gather:
        return Gather.SCALARS if cls.sizes(problem).depth % QUAD else Gather.PLAIN

    def _as_matrices(self, weights: Array) -> Array:
        """The right operand as [batch, depth, columns]."""
        raise NotImplementedError

    def _contraction(self, left: Tensor, right: Tensor, packed: b.Pointer | None) -> Contraction:
        raise NotImplementedError

    @classmethod
    def accepts(cls, problem: Problem[O]) -> bool:
        allowed = cls.precision == "fp32" or (cls.precision in problem.target.precisions and problem.constant[1])
        return allowed and is_plain(problem, 2)

    @classmethod
    def preference(cls, problem: Problem[O]) -> int:
        if cls.precision == "fp32":
            return 1
        sizes = cls.sizes(problem)
        return 2 if problem.target.precisions[0] == cls.precision and min(sizes[1:]) >= 16 else -1

    @classmethod
    def default(cls, problem: Problem[O]) -> TileConfig:
        gpu, tensor_cores = gpu_of(problem.target), cls.precision == "bf16"
        return estimate.best(cls.sizes(problem), gpu, cls.gather(problem), tensor_cores, problem.constant[1])

    @classmethod
    def space(cls, problem: Problem[O]) -> Space:
        return estimate.space(cls.sizes(problem), cls.precision == "bf16")

    def packing(self) -> Mapping[int, Callable[[Array], Array]]:
        return {1: lambda weights: pack(self.tiles, self._as_matrices(weights))} if self.problem.constant[1] else {}

    def launches(self, operands: Operands) -> Iterator[Launch]:
        left, right = operands.inputs
        return self._contraction(left, right, operands.packed.get(1)).launches(operands, self.target)


class MatmulBatch:
    """A matmul as a plain batch. Where every product has the same right operand, they are the rows of one."""

    def __init__(self, problem: Problem[Matmul]) -> None:
        self._shape, right = fixed(problem.output.shape), fixed(problem.inputs[1].shape)
        split = 0 if set(right[:-2]) <= {1} else len(self._shape) - 2
        self._batches, self._rows = self._shape[:split], self._shape[split:-1]
        self.sizes = Sizes(math.prod(self._batches), math.prod(self._rows), right[-1], right[-2])

    def in_result(self, batch: Dim, row: Dim, column: Dim) -> Shape:
        return (*unflatten(batch, self._batches), *unflatten(row, self._rows), column)

    def in_batch(self, x: Tensor, batch: Dim, row: Dim = 0) -> Shape:
        return broadcast_index(self.in_result(batch, row, 0)[:-2], x.shape[:-2], self._shape[:-2])

    def left(self, x: Tensor) -> Matrices:
        def locate(batch: Dim, row: Dim, k: Dim) -> tuple[Shape, e.Expr]:
            return (*self.in_batch(x, batch, row), *self.in_result(batch, row, k)[-2:]), e.TRUE

        sizes = self.sizes
        return Matrices(x, (sizes.batch, sizes.rows, sizes.depth), locate, len(x.shape) - 1, sizes.depth)

    def right(self, x: Tensor) -> Matrices:
        def locate(batch: Dim, k: Dim, column: Dim) -> tuple[Shape, e.Expr]:
            return (*self.in_batch(x, batch), k, column), e.TRUE

        sizes = self.sizes
        return Matrices(x, (sizes.batch, sizes.depth, sizes.columns), locate, len(x.shape) - 1, sizes.columns)


class TiledMatmul(TiledProduct[Matmul]):
    name, runs = "matmul_tiled", Matmul

    @classmethod
    def sizes(cls, problem: Problem[Matmul]) -> Sizes:
        return MatmulBatch(problem).sizes

    def layout(self) -> Layout:
        return Layout.row_major(self.problem.output.rank)

    def _as_matrices(self, weights: Array) -> Array:
        return weights.reshape(-1, *weights.shape[-2:])

    def _contraction(self, left: Tensor, right: Tensor, packed: b.Pointer | None) -> Contraction:
        batch = MatmulBatch(self.problem)

        def which(number: Dim) -> Dim:
            return flatten(batch.in_batch(right, number), right.shape[:-2])

        weights = Packed(packed, which) if packed else batch.right(right)
        return Contraction(self.tiles, batch.left(left), weights, self.problem.output, batch.in_result, self.layout())


class TiledConv(TiledProduct[Conv]):
    """Each group is a product of the batch, each output position a row, and the sum runs over taps, then channels."""

    name, runs = "conv_tiled", Conv

    @classmethod
    def sizes(cls, problem: Problem[Conv]) -> Sizes:
        (images, outputs, *space), groups = fixed(problem.output.shape), problem.op.groups
        depth = math.prod(fixed(problem.inputs[1].shape[1:]))
        return Sizes(groups, images * math.prod(space), outputs // groups, depth)

    @classmethod
    def gather(cls, problem: Problem[Conv]) -> Gather:
        if problem.inputs[1].shape[1] % QUAD:
            return Gather.SCALARS
        return Gather.TAPS if problem.op.window.taps > 1 else Gather.PLAIN

    @classmethod
    def accepts(cls, problem: Problem[Conv]) -> bool:
        return not problem.op.fill and super().accepts(problem)

    def layout(self) -> Layout:
        return Layout.channels_last(self.problem.output.rank)

    def _as_matrices(self, weights: Array) -> Array:
        sizes = self.tiles.sizes
        return np.moveaxis(weights, 1, -1).reshape(sizes.batch, sizes.columns, sizes.depth).transpose(0, 2, 1)

    def _contraction(self, left: Tensor, right: Tensor, packed: b.Pointer | None) -> Contraction:
        result = self.problem.output
        window, sizes, (channels,) = self.op.window, self.tiles.sizes, fixed(right.shape[1:2])

        def in_result(group: Dim, row: Dim, column: Dim) -> Shape:
            image, *position = unflatten(row, (result.shape[0], *result.shape[2:]))
            return image, group * sizes.columns + column, *position

        def in_left(group: Dim, row: Dim, k: Dim) -> tuple[Shape, e.Expr]:
            (image, _, *output), (*tap, channel) = in_result(group, row, 0), unflatten(k, (*window.size, channels))
            position = window.position(output, tap)
            edges = zip(position, left.shape[2:], window.before, window.after, strict=True)
            inside = (e.in_range(i, 0, size) for i, size, *padding in edges if padding != [0, 0])
            return (image, group * channels + channel, *position), e.all_of(inside)

        def in_right(group: Dim, k: Dim, column: Dim) -> tuple[Shape, e.Expr]:
            *tap, channel = unflatten(k, (*window.size, channels))
            return (group * sizes.columns + column, channel, *tap), e.TRUE

        a = Matrices(left, (sizes.batch, sizes.rows, sizes.depth), in_left, 1, channels)
        w = Matrices(right, (sizes.batch, sizes.depth, sizes.columns), in_right, 0, sizes.columns)
        weights = Packed(packed, lambda group: group) if packed else w
        return Contraction(self.tiles, a, weights, result, in_result, self.layout())


class TensorCoreMatmul(TiledMatmul):
    name, precision = "matmul_tiled_bf16", "bf16"


class TensorCoreConv(TiledConv):
    name, precision = "conv_tiled_bf16", "bf16"
