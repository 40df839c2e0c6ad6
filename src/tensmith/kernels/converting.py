"""Products that need each row of their left operand in a form of their own, and the kernels that run on them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensmith import sym
from tensmith.compute.regions import Region, Span, each_index
from tensmith.compute.view import Layout, View
from tensmith.kernels.base import C, O, Operands, Problem, Scratch, spaced_rows
from tensmith.kernels.output import Output
from tensmith.kernels.product import Product
from tensmith.kernels.staging import RegionKernel
from tensmith.loops.builder import Pointer
from tensmith.ops.windows import Conv
from tensmith.sym import Dim


class ConvertingProduct(Product):
    @property
    def row_size(self) -> Dim:
        """The elements that a converted row takes in scratch."""
        raise NotImplementedError

    def converter(self, operands: Operands, image: Dim, scratch: Scratch) -> Callable[[Pointer, Pointer], None]:
        """A function that converts a row into its place in scratch. `image` selects the operands' scale, if any."""
        raise NotImplementedError


class ConvertsRows(RegionKernel[O, C]):
    """Converts the rows that a region needs into scratch, once for all of a thread's tasks that share them."""

    product: Product

    @classmethod
    def default(cls, problem: Problem[O]) -> C:
        """Tasks that share rows follow one another, even if a run has more rows than were likely."""
        config: Any = super().default(problem)
        order = {"by_pixels" if isinstance(problem.op, Conv) else "by_rows": True}
        return replace(config, **order)  # type: ignore[no-any-return]

    @property
    def _depth_axis(self) -> int:
        return 1 if isinstance(self.op, Conv) else self.problem.inputs[0].rank - 1

    def reads(self, source: View) -> bool:
        return source.is_dense_along(self._depth_axis) and super().reads(source)

    def compute(self, region: Region, source: View, operands: Operands, output: Output, scratch: Scratch) -> None:
        product, needed, axis = self.product, self.needs(region), self._depth_axis
        assert isinstance(product, ConvertingProduct)
        most = tuple(product.row_size if i == axis else span.most for i, span in enumerate(needed))
        layout = spaced_rows(Layout((*(i for i in range(len(most)) if i != axis), axis)), most, product.dot.left)
        buffer = scratch.view(layout, product.dot.left, most)
        rows = buffer.placed_at(tuple(span.start for span in needed), source.shape)
        steps = self._steps()
        counts = [1 if i == axis else sym.ceil_div(span.size, steps[i]) for i, span in enumerate(needed)]
        convert = product.converter(operands, needed[0].start, scratch)
        held = scratch.unless_region_held(needed)
        with held, each_index(list(map(Span.whole, counts))) as numbers:
            index = [span.start + n * step for span, n, step in zip(needed, numbers, steps, strict=True)]
            convert(source.at(*index), rows.at(*index))
        super().compute(region, rows, replace(operands, scale=None), output, scratch)

    def _steps(self) -> list[int]:
        """The distance between the rows that are read, along each axis. A strided window of one tap skips rows."""
        if not isinstance(self.op, Conv):
            return [1] * self.problem.inputs[0].rank
        window = self.op.window
        return [1, 1, *(stride if size == 1 else 1 for size, stride in zip(window.size, window.strides, strict=True))]
