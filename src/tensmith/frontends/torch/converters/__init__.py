"""Converters, which translate the arguments of PyTorch's operators into calls of `ops`."""

from tensmith.frontends.torch.converters import (
    elementwise,
    indexing,
    layers,
    ranges,
    recurrent,
    reductions,
    shapes,
    windows,
)

__all__ = ["elementwise", "indexing", "layers", "ranges", "recurrent", "reductions", "shapes", "windows"]
