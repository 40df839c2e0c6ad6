"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace

from tensmith import ops, sym
from tensmith.errors import UnsupportedError
from tensmith.frontends.onnx.registry import Node, converter, fixed_size
from tensmith.graph import Value
from tensmith.ops import Window
from tensmith.ops.pooling import round_up_windows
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


def _pool_window(node: Node) -> tuple[Window, bool]:
    """The window, and whether to round the output's size up.

    The formulas for auto_pad give the same size either way.
    """
    round_up = node.attribute("ceil_mode", 0) and node.attribute("auto_pad") in ("", "NOTSET")
    return read_window(node, node[0].shape[2:], node.attribute("kernel_shape")), bool(round_up)


@converter("AveragePool")
def _average_pool(node: Node) -> Value:
    window, round_up = _pool_window(node)
    count_padding = bool(node.attribute("count_include_pad", 0))
    overhangs = round_up and round_up_windows(window, node[0].shape[2:]) != window
    if overhangs and count_padding and max(window.dilations) > 1:
        # Without dilations, PyTorch settles it: taps beyond the padding do not count.
        raise UnsupportedError(
            "ONNX's own test and ONNX Runtime disagree on the divisor when ceil_mode, count_include_pad and dilations "
            "meet: use explicit pads instead of ceil_mode"
        )
    return ops.average_pool(node[0], window, count_padding, round_up)


@converter("MaxPool", "LpPool")
def _pool(node: Node) -> list[Value | None]:
    x, (window, round_up) = node[0], _pool_window(node)
    window = round_up_windows(window, x.shape[2:]) if round_up else window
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
