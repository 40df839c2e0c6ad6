"""A machine as data. Kernels and code generation read these fields and never test for an instruction set by name."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.dtypes import DType


@dataclass(frozen=True)
class Dot:
    """One step of a contraction: each lane of a sum gains `depth` products of `left` and `right` elements.

    `intrinsic` takes (sum, left, right) as full vectors of their own types. Without one, `depth` is 1 and the operands
    are widened to the sum's type.
    """

    left: DType
    right: DType
    total: DType
    depth: int = 1
    intrinsic: str | None = None


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str  # LLVM's name
    features: frozenset[str]
    vector_bytes: int
    registers: int  # vector registers
    has_fma: bool
    l1: int  # bytes of data cache for each core
    l2: int
    l3: int  # shared
    cores: int  # the threads that defaults are chosen for; code runs with any number
    dots: tuple[Dot, ...] = ()

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.size

    def dot(self, left: DType, right: DType, total: DType) -> Dot:
        wanted = (left, right, total)
        return next((dot for dot in self.dots if (dot.left, dot.right, dot.total) == wanted), Dot(*wanted))
