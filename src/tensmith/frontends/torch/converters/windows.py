"""Convolution, pooling and resampling."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensmith import ops, sym
from tensmith.dtypes import float32, float64
from tensmith.frontends.torch.registry import Call, converter
from tensmith.graph import Value
from tensmith.ops.interpolation import Filter
from tensmith.ops.pooling import round_up_windows
from tensmith.ops.resizing import Alignment
from tensmith.ops.warping import Border

Each = int | Sequence[int]  # for every spatial axis, or one for all
_FILTERS: tuple[Filter, ...] = ("linear", "nearest", "cubic")
_BORDERS: tuple[Border, ...] = ("zeros", "border", "reflection")


def _each(rank: int, numbers: Each) -> tuple[int, ...]:
    numbers = [numbers] if isinstance(numbers, int) else numbers
    return tuple(numbers) * (rank // len(numbers))


def _window(rank: int, size: Any, stride: Each, padding: Each, dilation: Each = 1) -> ops.Window:
    return ops.Window(*(_each(rank, numbers) for numbers in (size, stride or size, dilation, padding, padding)))


@converter("convolution")
def _convolution(
    call: Call, x: Value, weight: Value, bias: Value | None, stride: Each, padding: Each, dilation: Each,
    transposed: bool, output_padding: Each, groups: int,
) -> Value:  # fmt: skip
    window = _window(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    if not transposed:
        return ops.conv(x, weight, bias, window, groups)
    after = tuple(crop - extra for crop, extra in zip(window.after, _each(x.rank - 2, output_padding), strict=True))
    return ops.conv_transpose(x, weight, bias, replace(window, after=after), groups)


def _batched(x: Value, rank: int) -> Value:
    return ops.unsqueeze(x, range(rank + 2 - x.rank))


def _like(x: Value, y: Value) -> Value:
    """Without a batch axis, if `x` has none."""
    return ops.squeeze(y, range(y.rank - x.rank))


def _max_pool(
    rank: int, call: Call, x: Value, kernel_size: Each, stride: Each = (), padding: Each = 0, dilation: Each = 1,
    ceil_mode: bool = False,
) -> list[Value]:  # fmt: skip
    window, space = _window(rank, kernel_size, stride, padding, dilation), x.shape[-rank:]
    window, images = round_up_windows(window, space) if ceil_mode else window, _batched(x, rank)
    positions = ops.fmod(ops.max_pool_indices(images, window), sym.product(space))
    return [_like(x, ops.pool("max", images, window)), _like(x, positions)]


def _average_pool(
    rank: int, call: Call, x: Value, kernel_size: Each, stride: Each = (), padding: Each = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Value:  # fmt: skip
    window, images = _window(rank, kernel_size, stride, padding), _batched(x, rank)
    if divisor_override is None:
        return _like(x, ops.average_pool(images, window, count_include_pad, ceil_mode))
    window = round_up_windows(window, x.shape[-rank:]) if ceil_mode else window
    return _like(x, ops.div(ops.pool("add", ops.widen(images), window), divisor_override))


for _rank in (2, 3):
    converter(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    converter(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


def _resize(how: ops.Resampling, call: Call, x: Value, size: Any, *rest: Any) -> Value:
    """After the size come `align_corners`, unless the filter is nearest, and scales: as a list or one by one."""
    aligned, *scales = (False, *rest) if how.filter == "nearest" else rest
    scales = list(scales[0]) if scales and isinstance(scales[0], Sequence) else scales
    axes = []
    for axis, count in enumerate(call.shape[2:]):
        scale = scales[axis] if axis < len(scales) and not aligned else None
        dtype = float32 if how.filter == "nearest" else float64
        axes.append(ops.Resized(2 + axis, count, None if scale is None else ops.as_value(scale, dtype)))
    return ops.resize(x, axes, replace(how, alignment="align_corners") if aligned else how)


_NEAREST: dict[str, Alignment] = {"upsample_nearest": "asymmetric", "_upsample_nearest_exact": "tf_half_pixel_for_nn"}
_RESAMPLINGS = {
    **{f"{name}{n}d": ops.Resampling("nearest", how, "floor") for name, how in _NEAREST.items() for n in (1, 2, 3)},
    **dict.fromkeys(["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], ops.Resampling("linear")),
    "upsample_bicubic2d": ops.Resampling("cubic"),
    "_upsample_bilinear2d_aa": ops.Resampling("linear", antialias=True, exclude_outside=True),
    "_upsample_bicubic2d_aa": ops.Resampling("cubic", cubic=-0.5, antialias=True, exclude_outside=True),
}
for _name, _how in _RESAMPLINGS.items():
    converter(_name)(partial(_resize, _how))


@converter("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(call: Call, x: Value, grid: Value, filter: int, border: int, align_corners: bool) -> Value:
    return ops.grid_sample(x, grid, _FILTERS[filter], _BORDERS[border], align_corners)
