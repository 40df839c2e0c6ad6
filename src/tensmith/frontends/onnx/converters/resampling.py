"""Operators that read images between their pixels."""

from typing import Any, get_args

from tensmith import ops, sym
from tensmith.dtypes import float64, int64
from tensmith.errors import ModelError
from tensmith.frontends.onnx.registry import Node, converter, fixed_size
from tensmith.graph import Value, constant, sizes
from tensmith.ops.indexing import Concat
from tensmith.ops.interpolation import USUAL_CUBIC, Filter
from tensmith.ops.resizing import Alignment, Resampling, Resized, Rounding
from tensmith.ops.views import normal_axis
from tensmith.ops.warping import Border
from tensmith.sym import Dim

_FILTERS: dict[str, Filter] = {
    "nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic",
}  # fmt: skip


def _one_of(node: Node, name: str, literal: Any) -> Any:
    return node.choice(name, {option: option for option in get_args(literal)})


def _scalars(vector: Value, count: int) -> list[Value]:
    """Looks through a Concat, with which exporters join the constants for batch and channels to the computed rest."""

    def split(x: Value) -> list[Value]:
        if isinstance(x.op, Concat) and x.rank == 1:
            return [scalar for part in x.inputs for scalar in split(part)]
        flat = ops.reshape(x, [size := fixed_size(x.type.size, "the number of scales or sizes")])
        return [ops.reshape(ops.narrow(flat, 0, i, 1), ()) for i in range(size)]

    if len(scalars := split(vector)) != count:
        raise ModelError(f"{count} scales, sizes or edges are needed, not {len(scalars)}")
    return scalars


@converter("Upsample")
def _upsample(node: Node) -> Value:
    x = node[0]
    scales = _scalars(node.optional(1) or constant(node.attribute("scales"), float64), x.rank)
    axes = [Resized(axis, ops.scaled_size(x.shape[axis], scale), scale) for axis, scale in enumerate(scales)]
    return ops.resize(x, axes, Resampling(node.choice("mode", _FILTERS), "asymmetric", "ceil_if_shrinking"))


@converter("Resize")
def _resize(node: Node) -> Value:
    if node.opset < 11:
        return _upsample(node)
    x, region = node[0], node.filled(1)
    axes = [normal_axis(axis, x.rank) for axis in node.attribute("axes", range(x.rank))]
    how = Resampling(
        node.choice("mode", _FILTERS),
        _one_of(node, "coordinate_transformation_mode", Alignment),
        _one_of(node, "nearest_mode", Rounding),
        node.attribute("cubic_coeff_a", USUAL_CUBIC),
        bool(node.attribute("antialias", 0)),
        bool(node.attribute("exclude_outside")),
        node.attribute("extrapolation_value"),
    )
    crops: list[tuple[Value, Value] | None] = [None] * len(axes)
    if region is not None and how.alignment == "tf_crop_and_resize":
        edges = _scalars(region, 2 * len(axes))
        crops = list(zip(edges[: len(axes)], edges[len(axes) :], strict=True))
    targets = zip(axes, _sizes_and_scales(node, [x.shape[axis] for axis in axes]), crops, strict=True)
    return ops.resize(x, [Resized(axis, size, scale, crop) for axis, (size, scale), crop in targets], how)


def _sizes_and_scales(node: Node, old: list[Dim]) -> list[tuple[Dim, Value | None]]:
    scales, wanted = node.filled(2), node.filled(3)
    if (scales is None) == (wanted is None):
        raise ModelError("it needs either scales or sizes")
    if scales is not None:
        return [(ops.scaled_size(n, scale), scale) for n, scale in zip(old, _scalars(scales, len(old)), strict=True)]
    new = [ops.read_sizes(size, 0, sym.LARGEST)[0] for size in _scalars(node[3], len(old))]
    policies = {"stretch": None, "not_larger": "min", "not_smaller": "max"}
    combine: Any = node.choice("keep_aspect_ratio_policy", policies, "stretch")
    if combine is None:
        return [(size, None) for size in new]
    before = ops.cast(sizes(old), float64)
    scale = ops.reduce(combine, ops.div(ops.cast(sizes(new), float64), before), [0], keepdims=False)
    rounded = ops.cast(ops.add(ops.mul(before, scale), 0.5), int64)
    return [(size, scale) for size in ops.read_sizes(rounded, 0, sym.LARGEST)]


@converter("GridSample")
def _grid_sample(node: Node) -> Value:
    border = _one_of(node, "padding_mode", Border)
    return ops.grid_sample(
        node[0], node[1], node.choice("mode", _FILTERS), border, bool(node.attribute("align_corners"))
    )


@converter("AffineGrid")
def _affine_grid(node: Node) -> Value:
    return ops.affine_grid(node[0], node.sizes(1, 0)[2:], bool(node.attribute("align_corners")))


@converter("RoiAlign")
def _roi_align(node: Node) -> Value:
    bins = node.attribute("output_height"), node.attribute("output_width")
    shifts = {"half_pixel": True, "output_half_pixel": False}
    return ops.roi_align(
        node[0], node[1], node[2], bins, node.attribute("spatial_scale"), node.attribute("sampling_ratio"),
        node.choice("mode", {"avg": "add", "max": "max"}),
        node.choice("coordinate_transformation_mode", shifts, "output_half_pixel"),
    )  # fmt: skip


@converter("MaxRoiPool")
def _max_roi_pool(node: Node) -> Value:
    images = ops.squeeze(ops.narrow(node[1], 1, 0, 1), [1])
    boxes = ops.narrow(node[1], 1, 1, node[1].shape[1] - 1)
    if len(bins := node.attribute("pooled_shape")) != 2:
        raise ModelError(f"pooled_shape must be a height and a width, not {bins}")
    return ops.roi_pool(node[0], boxes, images, bins, node.attribute("spatial_scale"))
