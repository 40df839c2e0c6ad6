"""Transposed and deformable convolution, and the inverses of unfolding and pooling."""

from collections.abc import Sequence
from dataclasses import replace

from tensmith import ops, sym
from tensmith.errors import ModelError
from tensmith.frontends.onnx.converters.windows import read_window
from tensmith.frontends.onnx.registry import Node, converter, fixed_size
from tensmith.graph import Value
from tensmith.ops import Window
from tensmith.ops.transposed_windows import spread_size
from tensmith.sym import Dim


def _padded_window(node: Node, space: Sequence[Dim], size: Sequence[Dim]) -> Window:
    """With the padding that the node spells out, whatever its `auto_pad`."""
    explicit = replace(node, attributes={**node.attributes, "auto_pad": "NOTSET"})
    return read_window(explicit, tuple(space), tuple(fixed_size(n, "the size of the window") for n in size))


@converter("ConvTranspose")
def _conv_transpose(node: Node) -> Value:
    space, padding = node[0].shape[2:], node.attribute("auto_pad")
    window = _padded_window(node, space, node[1].shape[2:])
    extra, wanted = (
        node.attribute("output_padding", [0] * len(space)),
        node.attribute("output_shape", ())[-len(space) :],
    )
    if len(extra) != len(space) or len(wanted) not in (0, len(space)):
        raise ModelError(f"output_padding and output_shape need one entry for each of {len(space)} spatial axes")
    if not wanted and padding in ("SAME_UPPER", "SAME_LOWER"):
        wanted = [n * stride for n, stride in zip(space, window.strides, strict=True)]
    if wanted:
        whole = spread_size(replace(window, before=(0,) * len(space), after=(0,) * len(space)), space)
        excess = [n + more - size for n, more, size in zip(whole, extra, wanted, strict=True)]
        before = tuple(sym.maximum(n + (padding != "SAME_UPPER"), 0) // 2 for n in excess)
        window = replace(window, before=before, after=tuple(n - part for n, part in zip(excess, before, strict=True)))
    window = replace(window, after=tuple(n - more for n, more in zip(window.after, extra, strict=True)))
    return ops.conv_transpose(node[0], node[1], node.optional(2), window, node.attribute("group"))


@converter("DeformConv")
def _deform_conv(node: Node) -> Value:
    window = _padded_window(node, node[0].shape[2:], node[1].shape[2:])
    groups = node.attribute("group"), node.attribute("offset_group")
    return ops.deform_conv(node[0], node[1], node[2], node.optional(4), node.optional(3), window, *groups)


@converter("Col2Im")
def _col2im(node: Node) -> Value:
    space = node.sizes(1, 0)
    return ops.fold_columns(node[0], space, _padded_window(node, space, node.integers(2)))


@converter("MaxUnpool")
def _max_unpool(node: Node) -> Value:
    x = node[0]
    window = _padded_window(node, x.shape[2:], node.attribute("kernel_shape"))
    shape = node.sizes(2, 0) if node.optional(2) else [*x.shape[:2], *spread_size(window, x.shape[2:])]
    zeros = ops.full([sym.product(shape)], 0, x.dtype)
    return ops.reshape(ops.scatter_elements(zeros, ops.reshape(node[1], [-1]), ops.reshape(x, [-1])), shape)
