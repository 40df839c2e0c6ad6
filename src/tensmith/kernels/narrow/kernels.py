"""Matmul, direct convolution and Winograd's on a narrow product. Stored tensors stay float32, so layers mix freely."""

from typing import Any

from tensmith import sym
from tensmith.compute.regions import Span, each_index
from tensmith.compute.view import View
from tensmith.dtypes import float32
from tensmith.kernels.base import C, Kernel, O, Problem, Scratch, require
from tensmith.kernels.blocking import FP32, PRECISIONS, direct_cycles, sparing_registers
from tensmith.kernels.conv import ConvConfig, ConvKernel
from tensmith.kernels.converting import ConvertsRows
from tensmith.kernels.matmul import MatmulConfig, MatmulKernel
from tensmith.kernels.narrow.products import Bfloat16Product, Int16Product, NarrowProduct
from tensmith.kernels.product import Product
from tensmith.kernels.staging import RegionKernel
from tensmith.kernels.winograd import config as winograd
from tensmith.kernels.winograd.config import WinogradConfig
from tensmith.kernels.winograd.geometry import Tiles
from tensmith.kernels.winograd.kernel import WinogradKernel, planes
from tensmith.ops.products import Matmul
from tensmith.ops.windows import Conv
from tensmith.sym import Dim, Shape

_PRODUCTS = {"int16": Int16Product, "bf16": Bfloat16Product}
_PAYS_BELOW = 0.9  # of the cycles in float32, which is also more exact
_IMAGE_CHANNELS = 4


class _Narrow(RegionKernel[O, C]):
    product: Product

    def __init__(self, problem: Problem[O], config: C) -> None:
        super().__init__(problem, config)
        dot = self.target.narrow_dot(self.precision)
        assert dot is not None
        self.narrowed: NarrowProduct = _PRODUCTS[self.precision](self.target, dot, self.product)
        self.product = self.narrowed

    @classmethod
    def accepts(cls, problem: Problem[O]) -> bool:
        allowed = cls.precision in problem.target.precisions and problem.target.narrow_dot(cls.precision) is not None
        return allowed and problem.is_float32 and problem.constant[1] and super().accepts(problem)

    @classmethod
    def cycles(cls, problem: Problem[O]) -> float:
        raise NotImplementedError

    @classmethod
    def preference(cls, problem: Problem[O]) -> int:
        """Only the quickest kernel of the precision that was asked for first, and only if float32 is slower."""
        if cls.precision != problem.target.precisions[0]:
            return -2
        alike = (x for x in NARROW_KERNELS if x.precision == cls.precision and x.runs is cls.runs)
        best = min((x for x in alike if x.accepts(problem)), key=lambda kernel: kernel.cycles(problem))
        return 3 if best is cls and cls.cycles(problem) < _PAYS_BELOW * _float_cycles(problem) else -2

    @classmethod
    def default(cls, problem: Problem[O]) -> C:
        dot = problem.target.narrow_dot(cls.precision)
        assert dot is not None
        return super().default(sparing_registers(problem, dot))


class _NarrowMatmul(_Narrow[Matmul, MatmulConfig], ConvertsRows[Matmul, MatmulConfig], MatmulKernel):
    @classmethod
    def preference(cls, problem: Problem[Matmul]) -> int:
        """The estimates compare register tiles, and the generic kernel outruns those where it is the default."""
        return super().preference(problem) if MatmulKernel.preference(problem) > 0 else -2

    @classmethod
    def cycles(cls, problem: Problem[Matmul]) -> float:
        return _matmul_cycles(problem, cls.precision)


class _NarrowConv(_Narrow[Conv, ConvConfig], ConvertsRows[Conv, ConvConfig], ConvKernel):
    @classmethod
    def accepts(cls, problem: Problem[Conv]) -> bool:
        return problem.op.groups == 1 and super().accepts(problem)

    @classmethod
    def preference(cls, problem: Problem[Conv]) -> int:
        """A layer of few channels reads the image itself. It gains little, and every later one inherits its error."""
        return super().preference(problem) if problem.likely(problem.inputs[1].shape[1]) > _IMAGE_CHANNELS else -2

    @classmethod
    def cycles(cls, problem: Problem[Conv]) -> float:
        return winograd.plain_cycles(problem, PRECISIONS[cls.precision])


class MatmulInt16(_NarrowMatmul):
    name, precision = "matmul_int16", "int16"


class MatmulBfloat16(_NarrowMatmul):
    name, precision = "matmul_bf16", "bf16"


class ConvInt16(_NarrowConv):
    name, precision = "conv_int16", "int16"


class ConvBfloat16(_NarrowConv):
    name, precision = "conv_bf16", "bf16"


class WinogradInt16(_Narrow[Conv, WinogradConfig], WinogradKernel):
    """Narrows the transformed input. There is none for bf16, whose errors the transforms would make too large."""

    name, precision = "winograd_int16", "int16"

    def __init__(self, problem: Problem[Conv], config: WinogradConfig) -> None:
        require(not config.late_weights, "weights in int16 are transformed while compiling")
        super().__init__(problem, config)

    @classmethod
    def cycles(cls, problem: Problem[Conv]) -> float:
        return winograd.cycles(problem, PRECISIONS[cls.precision])

    def input_planes(self, tiles: Tiles, scratch: Scratch) -> View:
        size = self.narrowed.row_size
        assert isinstance(size, int)
        return planes(scratch, self.product.dot.left, self.geometry.positions, tiles.most, size, size)

    def transform_input(
        self, source: View, image: Dim, corner: Shape, inputs: View, tile: Dim, scratch: Scratch
    ) -> None:
        positions, depth = self.geometry.positions, self.geometry.depth
        wide = planes(scratch, float32, positions, 1, depth, depth)
        super().transform_input(source, image, corner, wide, 0, scratch)
        with each_index([Span.whole(positions)]) as (position,):
            self.narrowed.narrow(wide.at(position, 0, 0), inputs.at(position, tile, 0))


def _matmul_cycles(problem: Problem[Matmul], precision: str) -> float:
    shape = problem.output.shape
    rows, columns, depth = map(problem.likely, (sym.product(shape[:-1]), shape[-1], problem.inputs[1].shape[-2]))
    return direct_cycles(problem.target, PRECISIONS[precision], rows, columns, depth, taps=1)


def _float_cycles(problem: Problem[Any]) -> float:
    if isinstance(problem.op, Matmul):
        return _matmul_cycles(problem, Kernel.precision)
    transformed = [winograd.cycles(problem, FP32)] if WinogradKernel.accepts(problem) else []
    return min(winograd.plain_cycles(problem, FP32), *transformed, float("inf"))


NARROW_KERNELS: list[type[_Narrow[Any, Any]]] = [MatmulInt16, MatmulBfloat16, ConvInt16, ConvBfloat16, WinogradInt16]
