"""Sequences of tensors, as exporters write `split`, `chunk` and `unbind`. They exist only while a model is imported."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensmith import ops, sym
from tensmith.dtypes import bool_, int64
from tensmith.errors import ModelError, UnsupportedError
from tensmith.frontends.onnx.registry import Node, converter, fixed_size
from tensmith.graph import Kind, Op, TensorType, Value, apply, constant
from tensmith.ops.views import normal_axis

_LONGEST = 1 << 12  # each element is a node


@dataclass(frozen=True)
class _Listing(Op):
    """Stands for the sequence of its inputs. Its readers take those instead, so no finished graph keeps it."""

    kind = Kind.OPAQUE

    def infer(self, *items: TensorType) -> TensorType:
        return TensorType(bool_, ())


def _sequence(items: Sequence[Value]) -> Value:
    return apply(_Listing(), *items)


def _items(node: Node) -> list[Value]:
    if not isinstance(node[0].op, _Listing):
        raise UnsupportedError("input 0 must be a sequence whose elements are known while compiling")
    return list(node[0].inputs)


def _position(node: Node, number: int, count: int, last: int) -> int:
    (position,) = node.integers(number)
    if not -count <= position <= last:
        raise ModelError(f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position


@converter("SequenceEmpty", "SequenceConstruct")
def _construct(node: Node) -> Value:
    return _sequence(node.rest())


@converter("SplitToSequence")
def _split(node: Node) -> Value:
    x, split = node[0], node.optional(1)
    axis = normal_axis(node.attribute("axis"), x.rank)
    if split and split.rank:
        return _sequence(ops.split(x, axis, node.sizes(1, first=0)))
    size, each = x.shape[axis], node.sizes(1, first=1)[0] if split else 1
    if sym.at_most(each, 0):
        raise ModelError(f"it cannot cut pieces of size {each}")
    count = fixed_size(sym.ceil_div(size, each), "the number of pieces")
    if count > _LONGEST:
        raise UnsupportedError(f"it makes {count:,} pieces, and the limit is {_LONGEST:,}")
    pieces = ops.split(x, axis, [sym.minimum(each, size - i * each) for i in range(count)])
    return _sequence(pieces if split or node.attribute("keepdims") else [ops.squeeze(y, [axis]) for y in pieces])


@converter("SequenceAt")
def _at(node: Node) -> Value:
    items = _items(node)
    return items[_position(node, 1, len(items), len(items) - 1)]


@converter("SequenceInsert")
def _insert(node: Node) -> Value:
    items = _items(node)
    items.insert(_position(node, 2, len(items), len(items)) if node.optional(2) else len(items), node[1])
    return _sequence(items)


@converter("SequenceErase")
def _erase(node: Node) -> Value:
    items = _items(node)
    del items[_position(node, 1, len(items), len(items) - 1) if node.optional(1) else -1]
    return _sequence(items)


@converter("SequenceLength")
def _length(node: Node) -> Value:
    return constant(len(_items(node)), int64)


@converter("ConcatFromSequence")
def _concat(node: Node) -> Value:
    items, axis = _items(node), node.attribute("axis")
    return ops.concat([ops.unsqueeze(x, [axis]) for x in items] if node.attribute("new_axis") else items, axis)
