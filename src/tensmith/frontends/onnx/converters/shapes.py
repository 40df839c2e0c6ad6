"""Constants, shapes, and operators that only rearrange elements."""

import numpy as np

from tensmith import ops, sym
from tensmith.dtypes import float32, int64
from tensmith.errors import ModelError, OpenInputError, UnsupportedError
from tensmith.frontends.onnx.registry import Node, converter, fixed_size
from tensmith.graph import Value, constant, known, sizes
from tensmith.ops.padding import PadMode
from tensmith.ops.views import normal_axis
from tensmith.sym import LARGEST, Dim

_CONSTANT_TYPES = {
    "value": None, "sparse_value": None,
    "value_int": int64, "value_ints": int64, "value_float": float32, "value_floats": float32,
}  # fmt: skip
_PAD_MODES: dict[str, PadMode] = {"constant": "constant", "edge": "edge", "reflect": "reflect", "wrap": "wrap"}
_LARGE = 1 << 16
_ENDLESS = (2**31 - 1, 2**63 - 1)


@converter("Constant")
def _constant(node: Node) -> Value:
    for name, dtype in _CONSTANT_TYPES.items():
        if name in node.attributes:
            return constant(node.attribute(name), dtype)
    raise UnsupportedError("it holds no numbers, and strings are not supported")


@converter("ConstantOfShape")
def _constant_of_shape(node: Node) -> Value:
    return ops.expand(ops.reshape(constant(node.attribute("value", np.float32(0))), ()), node.sizes(0, first=0))


@converter("Identity", "OptionalGetElement")
def _identity(node: Node) -> Value:
    return node[0]


@converter("OptionalHasElement")
def _has_element(node: Node) -> Value:
    """Optional values are refused, but these operators also take a plain tensor, or nothing."""
    return constant(node.optional(0) is not None)


@converter("Shape")
def _shape(node: Node) -> Value:
    return sizes(node[0].shape[node.attribute("start", 0) : node.attribute("end", None)])


@converter("Size")
def _size(node: Node) -> Value:
    return sizes([node[0].type.size], ())


@converter("Reshape")
def _reshape(node: Node) -> Value:
    x, wanted = node[0], node.sizes(1, first=-1)
    unread = list(map(_may_be_special, wanted))
    if not node.attribute("allowzero", 0):
        for axis, size in enumerate(wanted[: x.rank]):
            if size == 0 or unread[axis]:
                wanted[axis] = size + (sym.clamp(size + 1, 0, 1) - sym.clamp(size, 0, 1)) * x.shape[axis]
    if not any(unread):
        return ops.reshape(x, wanted)
    if -1 in wanted:
        return ops.reshape(x, [ops.rename_size(n) if new else n for n, new in zip(wanted, unread, strict=True)])
    rest = x.type.size // sym.product(sym.maximum(size, 1) for size in wanted)
    resolved = (sym.maximum(size, 0) + sym.clamp(-size, 0, 1) * rest for size in wanted)
    return ops.reshape(x, [ops.rename_size(n) if new else n for n, new in zip(resolved, unread, strict=True)])


def _may_be_special(size: Dim) -> bool:
    """Whether only a run tells if this is a size, or the 0 that copies one, or the -1 that asks for what is left.

    A formula that is a size for large inputs, as a convolution's length is, is taken at its word. Allowing for the
    other meanings would hide what it is equal to.
    """
    large = {symbol: symbol + _LARGE for symbol in sym.free(size) if symbol.first == 0}
    return not isinstance(size, int) and not sym.nonnegative(sym.substitute(size, large))


@converter("Flatten")
def _flatten(node: Node) -> Value:
    return ops.flatten(node[0], node.attribute("axis"))


@converter("Squeeze")
def _squeeze(node: Node) -> Value:
    x = node[0]
    if axes := node.axes(1):
        return ops.squeeze(x, axes)
    ones = []
    for axis, size in enumerate(x.shape):
        is_one = sym.clamp(size, 0, 1) - sym.clamp(size - 1, 0, 1)
        try:
            ones += [axis] * fixed_size(is_one, "which axes have size 1")
        except OpenInputError:
            raise
        except UnsupportedError:
            x = ops.require(x, is_one, 0, "the data gave an axis size 1, which changes the rank: name the axes to drop")
    return ops.squeeze(x, ones)


@converter("Unsqueeze")
def _unsqueeze(node: Node) -> Value:
    return ops.unsqueeze(node[0], node.axes(1) or [])


@converter("Transpose")
def _transpose(node: Node) -> Value:
    return ops.transpose(node[0], node.attribute("perm", range(node[0].rank)[::-1]))


@converter("Expand")
def _expand(node: Node) -> Value:
    return ops.expand(node[0], node.sizes(1, first=0))


@converter("Tile")
def _tile(node: Node) -> Value:
    return ops.tile(node[0], node.sizes(1, first=0))


@converter("Concat")
def _concat(node: Node) -> Value:
    return ops.concat(node.rest(), node.attribute("axis"))


@converter("Split")
def _split(node: Node) -> list[Value]:
    x, axis, pieces = node[0], node.attribute("axis"), len(node.outputs)
    counts = node.sizes(1, first=0) if node.optional(1) else node.attribute("split", None)
    if not counts:
        size = x.shape[normal_axis(axis, x.rank)]
        each = sym.ceil_div(size, pieces)
        last = size - each * (pieces - 1) if node.opset >= 18 else each
        counts = [each] * (pieces - 1) + [last]
    if len(counts) != pieces:
        raise ModelError(f"it has {pieces} outputs for {len(counts)} pieces")
    return ops.split(x, axis, counts)


@converter("Slice")
def _slice(node: Node) -> Value:
    x, axes = node[0], node.axes(3)
    starts = node.attribute("starts") if node.opset < 10 else _bounds(node[1])
    steps = node.integers(4) if node.optional(4) else [1] * len(starts)
    stops = node.attribute("ends") if node.opset < 10 else _bounds(_toward_steps(node[2], steps))
    for axis, start, stop, step in zip(range(len(starts)) if axes is None else axes, starts, stops, steps, strict=True):
        x = ops.slice_(x, axis, start, stop, step)
    return x


def _toward_steps(stops: Value, steps: list[int]) -> Value:
    """To ONNX Runtime, the largest int32 or int64 means "to the end" in either direction. Reversals rely on that."""
    backward = [step < 0 for step in steps]
    if not any(backward):
        return stops
    if known(stops) is not None:
        pairs = zip(ops.read_sizes(stops), backward, strict=True)
        return sizes([-(2**63) if back and stop in _ENDLESS else stop for stop, back in pairs])
    stops = ops.cast(stops, int64)
    endless = ops.or_(*(ops.equal(stops, largest) for largest in _ENDLESS))
    return ops.where(ops.and_(endless, constant(backward)), int64.lowest, stops)


def _bounds(bounds: Value) -> list[Dim]:
    """Models say "to the end" with the largest int64, which arithmetic on sizes would overflow."""
    if known(bounds) is not None:
        return ops.read_sizes(bounds)
    fixed_size(bounds.type.size, "the number of axes to slice")
    raw = ops.read_sizes(bounds)
    return [n if isinstance(n, int) else ops.rename_size(sym.clamp(n, -LARGEST, LARGEST), -LARGEST) for n in raw]


@converter("Pad")
def _pad(node: Node) -> Value:
    x, axes = node[0], node.axes(3)
    amounts = node.attribute("pads") if node.opset < 11 else node.sizes(1)
    axes = range(x.rank) if axes is None else [normal_axis(axis, x.rank) for axis in axes]
    if len(amounts) != 2 * len(axes):
        raise ModelError(f"it has {len(amounts)} pads for {len(axes)} axes")
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    for position, axis in enumerate(axes):
        before[axis], after[axis] = amounts[position], amounts[position + len(axes)]
    mode = node.choice("mode", _PAD_MODES)
    return ops.pad(x, before, after, mode, node.filled(2) or node.attribute("value", 0))


@converter("DepthToSpace", "SpaceToDepth")
def _blocks(node: Node) -> Value:
    move = ops.depth_to_space if node.op_type == "DepthToSpace" else ops.space_to_depth
    return move(node[0], node.attribute("blocksize"), node.choice("mode", {"DCR": False, "CRD": True}, "DCR"))


@converter("Range")
def _range(node: Node) -> Value:
    return ops.arange(*(ops.reshape(node[position], ()) for position in range(3)))


@converter("EyeLike")
def _eye_like(node: Node) -> Value:
    rows, columns = node[0].shape
    return ops.eye((rows, columns), node.attribute("k"), node.dtype("dtype", node[0].dtype))
