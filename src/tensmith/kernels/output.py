"""Where a hand-written kernel puts its results: through the epilogue, into a view."""

from collections.abc import Callable, Sequence

from tensmith.compute.formula import Formula
from tensmith.compute.lower import Scope
from tensmith.compute.tensor import Tensor
from tensmith.compute.view import View, index_of
from tensmith.graph import TensorType
from tensmith.loops.expr import Expr, Var
from tensmith.sym import Dim


class Output:
    def __init__(self, result: TensorType, epilogue: Callable[[Tensor], Tensor], view: View) -> None:
        self.view, self.epilogue = view, epilogue
        self._result = Var(result.dtype, 1, "result")
        self._formula = Formula(epilogue(Tensor(result.shape, result.dtype, lambda _: self._result)))
        self._offset = view.offset_of(index_of(self._formula.axes))

    @property
    def cost(self) -> int:
        """Instructions in the epilogue."""
        return self._formula.cost

    def put(self, index: Sequence[Dim], axis: int, value: Expr, active: Dim) -> None:
        """Takes the operator's results from `index` onwards along `axis`: the first `active` lanes of `value`."""
        axes = self._formula.axes
        scope = Scope(self._formula, value.lanes).at(dict(zip(axes, index, strict=True)))
        scope = scope.vector(axes[axis], index[axis], value.lanes, active)
        scope.values[self._result] = value
        scope.store(self.view.base, self._offset, scope.value(self._formula.root))
