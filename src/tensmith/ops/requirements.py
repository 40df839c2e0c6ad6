"""Checks on shapes that several operators share."""

from collections.abc import Iterator

from tensmith.errors import ModelError
from tensmith.graph import Requirement, TensorType, Value
from tensmith.loops.expr import equal, less
from tensmith.sym import Dim, Shape


def expect_rank(x: Value | TensorType, rank: int, what: str) -> None:
    if x.rank != rank:
        raise ModelError(f"{what} must have {rank} dimensions, not shape {x.shape}")


def has_shape(x: TensorType, shape: Shape, what: str) -> Iterator[Requirement]:
    expect_rank(x, len(shape), what)
    for size, wanted in zip(x.shape, shape, strict=True):
        yield Requirement(equal(size, wanted), f"{what} must have shape {shape}, not {x.shape}")


def can_be_sampled(space: Shape, samples: Dim) -> Iterator[Requirement]:
    for size in space:
        yield Requirement(less(0, size) | equal(samples, 0), f"cannot take samples from an empty image of size {space}")
