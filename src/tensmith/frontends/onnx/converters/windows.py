"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace

from tensmith import ops, sym
from tensmith.errors import UnsupportedError
from tensmith.frontends.onnx.registry import Node, converter, fixed_size
from tensmith.graph import Value
from tensmith.ops import Window
from tensmith.ops.pooling import average_of_windows, round_up_windows
from tensmith.sym import Dim, Shape

_ODD_PADDING_FIRST = {"SAME_UPPER": False, "SAME_LOWER": True}


def read_window(node: Node, space: Shape, size: Sequence[Dim]) -> Window:
    """The window that a node's strides, dilations, pads and auto_pad describe."""
    rank, auto_pad = len(size), node.attribute("auto_pad", "") or "NOTSET"
    pads = (auto_pad == "NOTSET" and node.attribute("pads", None)) or (0,) * 2 * rank
    strides, dilations = (node.attribute(name, None) or (1,) * rank for name in ("strides", "dilations"))
    window = Window(
        tuple(fixed_size(n, "the size of a window") for n in size), strides, dilations, pads[:rank], pads[rank:]
    )
    if auto_pad in ("NOTSET", "VALID"):
        return window
    axes = zip(space, strides, window.reach, strict=True)
    totals = [sym.maximum(reach - 1 - (n - 1) % stride, 0) for n, stride, reach in axes]
    odd_first = node.choice("auto_pad", _ODD_PADDING_FIRST)
    before = tuple((total + odd_first) // 2 for total in totals)
    return replace(window, before=before, after=tuple(total - n for total, n in zip(totals, before, strict=True)))


def convolve(node: Node, x: Value, weights: Value, bias: Value | None) -> Value:
    return ops.conv(x, weights, bias, read_window(node, x.shape[2:], weights.shape[2:]), node.attribute("group", 1))


@converter("Conv")
def _conv(node: Node) -> Value:
    return convolve(node, node[0], node[1], node.optional(2))


def _pool_windows(node: Node) -> tuple[Window, Window]:
    """The window that the node describes, and the same with the padding that lets a partial one in."""
    space = node[0].shape[2:]
    window = read_window(node, space, node.attribute("kernel_shape"))
    if node.attribute("auto_pad", "") in _ODD_PADDING_FIRST:
        return window, window
    return window, (round_up_windows if node.attribute("ceil_mode", 0) else _with_short_window)(window, space)


def _with_short_window(window: Window, space: Shape) -> Window:
    """ONNX Runtime rounds the number of strides toward zero, so an input shorter than the window can give a result."""
    after = list(window.after)
    for axis, (size, stride, reach) in enumerate(zip(space, window.strides, window.reach, strict=True)):
        least = reach - window.before[axis] - window.after[axis]
        if not sym.at_most(least, sym.maximum(size, 1)):  # it refuses an empty axis, which thus stays empty
            after[axis] += sym.clamp(least - size, 0, sym.minimum(stride, least) - 1)
    return replace(window, after=tuple(after))


@converter("AveragePool")
def _average_pool(node: Node) -> Value:
    window, sliding = _pool_windows(node)
    count_padding, round_up = bool(node.attribute("count_include_pad", 0)), node.attribute("ceil_mode", 0)
    if round_up and sliding != window and count_padding and max(window.dilations) > 1:
        # Without dilations, PyTorch settles it: taps beyond the padding do not count.
        raise UnsupportedError(
            "ONNX's own test and ONNX Runtime disagree on the divisor when ceil_mode, count_include_pad and dilations "
            "meet: use explicit pads instead of ceil_mode"
        )
    if node.opset < 19 and not round_up:  # ONNX Runtime's older kernel counts what a short input lacks as padding
        window = sliding
    return average_of_windows(node[0], window, sliding, count_padding)


@converter("MaxPool", "LpPool")
def _pool(node: Node) -> list[Value | None]:
    x, (_, window) = node[0], _pool_windows(node)
    if node.op_type == "LpPool":
        return [ops.norm_pool(x, window, node.attribute("p"))]
    indices = ops.max_pool_indices(x, window, bool(node.attribute("storage_order"))) if node.wants(1) else None
    return [ops.pool("max", x, window), indices]


@converter("GlobalAveragePool")
def _global_average_pool(node: Node) -> Value:
    return ops.mean(node[0], range(2, node[0].rank))


@converter("GlobalMaxPool")
def _global_max_pool(node: Node) -> Value:
    return ops.reduce("max", node[0], range(2, node[0].rank))


@converter("GlobalLpPool")
def _global_lp_pool(node: Node) -> Value:
    return ops.norm(node[0], range(2, node[0].rank), node.attribute("p"))
