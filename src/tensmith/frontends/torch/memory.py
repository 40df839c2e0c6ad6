"""How traced tensors lie in memory, and which of them share it."""

import operator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_or


def viewed(node: Node) -> Node | None:
    """The node whose memory this one is a view of, if it is a view."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    is_part = node.target is operator.getitem and viewed(source) is not None  # of a split
    return source if is_part or getattr(node.target, "is_view", False) else None


def bases(node: Node) -> list[Node]:
    """The node, what it is a view of, and so on to the node that owns the memory."""
    source = viewed(node)
    return [node, *(bases(source) if source else [])]


def memory_order(traced: torch.Tensor) -> list[int] | None:
    """The axes from the outermost in memory to the innermost. None if the elements have gaps or overlap."""
    left, order, stride = list(range(traced.dim())), list[int](), 1
    while left:
        fits = (sym_or(traced.shape[axis] == 1, traced.stride(axis) == stride) for axis in left)
        if not (fitting := [place for place, fit in enumerate(fits) if statically_known_true(fit)]):
            return None
        order.insert(0, left.pop(fitting[-1]))
        stride = stride * traced.shape[order[0]]
    return order
