"""For code that takes only plain memory, as a C function does: its operands before it, and its epilogue after."""

from collections.abc import Callable, Generator, Iterator

from tensmith import sym
from tensmith.compute.tensor import Tensor, flatten
from tensmith.compute.view import View, index_of
from tensmith.graph import TensorType
from tensmith.kernels.base import Launch, Operands
from tensmith.kernels.generic import computing
from tensmith.target import Target

Suits = Callable[[View], bool]


def is_row_major(view: View) -> bool:
    index = index_of(view.axes)
    return sym.free(view.offset_of(index) - flatten(index, view.shape)).isdisjoint(view.axes)


def has_dense_rows(view: View) -> bool:
    return not view.shape or view.is_dense_along(-1)


def in_memory(tensor: Tensor, suits: Suits, operands: Operands, target: Target) -> Generator[Launch, None, View]:
    """Gives the tensor where it lies if that suits, and otherwise a row-major copy, after the launch that makes it."""
    view = View.behind(tensor)
    if view is None or not suits(view):
        view = operands.temporary(TensorType(tensor.dtype, tensor.shape))
        yield computing(tensor, view, target)
    return view


def result_view(type: TensorType, suits: Suits, operands: Operands) -> View:
    """Where to leave the result for `tail`: in the output itself, if that suits."""
    (output,) = operands.outputs
    return output if output.dtype == type.dtype and suits(output) else operands.temporary(type)


def tail(result: View, operands: Operands, target: Target) -> Iterator[Launch]:
    """The whole epilogue as one launch, under the target's generic schedule."""
    stored = result.tensor()
    if (finished := operands.epilogue(stored)) is not stored or result is not operands.outputs[0]:
        yield computing(finished, operands.outputs[0], target)
