"""Elementary functions of float32 as branch-free arithmetic, which runs on whole vectors."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.dtypes import float32, float64, int32, int64
from tensmith.loops.expr import Expr, apply, bitcast, cast
from tensmith.target import Target


def expand(name: str, args: Sequence[Expr], target: Target) -> Expr:
    return cast(apply(name, *(cast(arg, float64) for arg in args)), float32)


def with_sign(size: Expr, source: Expr) -> Expr:
    """`size`, with its sign flipped where `source` is negative."""
    integer = int32 if size.dtype == float32 else int64
    return bitcast(bitcast(size, integer) ^ bitcast(source, integer) & integer.lowest, size.dtype)
