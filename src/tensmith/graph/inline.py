"""Joins the index expressions of several nodes into one."""

from collections.abc import Callable, Iterable, Mapping

from tensmith.compute.tensor import Tensor
from tensmith.graph.ir import Node, Value
from tensmith.loops.expr import as_expr


class Inliner:
    """Gives the tensor of any value: its definition if one of `nodes` makes it, or else what `stored` says."""

    def __init__(
        self, nodes: Iterable[Node], stored: Callable[[Value], Tensor], given: Mapping[Value, Tensor] | None = None
    ) -> None:
        self._nodes, self._stored, self._tensors = set(nodes), stored, dict(given or {})

    def __getitem__(self, value: Value) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = self._define(value)
        return self._tensors[value]

    def _define(self, value: Value) -> Tensor:
        if value.node in self._nodes and value.node is not None:
            return value.node.op.tensor(value.type, *(self[x] for x in value.inputs))
        if is_literal(value) and value.data is not None:
            number = as_expr(value.data.item(), value.dtype.arithmetic)
            return Tensor(value.shape, value.dtype, lambda _: number)
        return self._stored(value)


def is_literal(value: Value) -> bool:
    """A constant of one element is written into the code."""
    return value.data is not None and value.data.size == 1
