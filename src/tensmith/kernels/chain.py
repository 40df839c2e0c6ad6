"""Depth-first fusion: each kernel of a chain makes just the region that the next needs, in the thread's scratch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensmith.compute.regions import Cut, Tiling
from tensmith.dispatch.workload import Choice
from tensmith.kernels.base import Kernel, Launch, Operands, require
from tensmith.kernels.staging import RegionKernel, Stage
from tensmith.kernels.windowed import WindowedKernel, image_tiling


@dataclass(frozen=True)
class ChainConfig:
    task_pixels: int  # of the last kernel's output; for matmuls, rows
    task_width: int  # 0 is the image's
    channels: int  # that a depthwise kernel, and so the kernel before it, takes at a time
    by_pixels: bool  # what the threads divide, if the last kernel is depthwise


def tilings(kernels: Sequence[Kernel[Any, Any]], config: ChainConfig) -> list[Tiling]:
    """The last kernel's tiles are the tasks. An earlier one computes what is asked of it, a few channels at a time."""
    require(min(config.task_pixels, config.channels) > 0 <= config.task_width, "a task cannot be empty")
    result, granule = [], 1
    for kernel in kernels:
        require(isinstance(kernel, RegionKernel), f"{kernel.name} does not compute regions")
        assert isinstance(kernel, RegionKernel)
        own, shape = kernel.tiling(), kernel.problem.output.shape
        if not isinstance(kernel, WindowedKernel):
            rows = Cut(config.task_pixels if kernel is kernels[-1] else None)
            result.append(Tiling((*own.cuts[:-2], rows, Cut()), tuple(range(len(shape)))))
            continue
        granule = math.lcm(own.cuts[1].granule, granule if kernel.channelwise else 1)
        channels = Cut(config.channels, granule) if kernel.channelwise else Cut()
        if kernel is kernels[-1]:
            granules = tuple(cut.granule for cut in own.cuts[2:])
            result.append(
                image_tiling(shape, config.task_pixels, config.task_width, channels, config.by_pixels, granules)
            )
        else:
            result.append(Tiling((Cut(), channels, *[Cut()] * (len(shape) - 2)), tuple(range(len(shape)))))
    return result


def chained(members: Sequence[tuple[Kernel[Any, Any], Operands]], choice: Choice) -> Launch:
    config = ChainConfig(**choice.config)  # type: ignore[arg-type]
    stage = None
    for (kernel, operands), tiling in zip(members, tilings([kernel for kernel, _ in members], config), strict=True):
        assert isinstance(kernel, RegionKernel)
        stage = Stage(kernel, operands, tiling, stage)
    assert stage is not None
    return stage.launch()
