"""The statements of the loop IR. Everything that touches memory or decides what runs is a statement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tensmith.dtypes import DType
from tensmith.loops.expr import Expr, Var
from tensmith.sym import Dim, Symbol


@dataclass(frozen=True)
class Place:
    """`offset` elements of `dtype` past the pointer `base`; aligned to one element, no more."""

    base: Expr
    dtype: DType
    offset: Dim


@dataclass(frozen=True)
class Load:
    """Adjacent lanes, or with `spread` each lane that many elements further on. Lanes outside `mask` read as zero."""

    result: Var
    place: Place
    mask: Expr | None = None
    spread: Expr | None = None


@dataclass(frozen=True)
class Store:
    place: Place
    value: Expr
    mask: Expr | None = None
    spread: Expr | None = None


@dataclass(frozen=True)
class Prefetch:
    """A hint to bring a line into cache `level`. The place need not be valid."""

    place: Place
    level: Literal[1, 2]


@dataclass(frozen=True)
class Atomic:
    """Sequentially consistent, on an integer. `result` is the value before; `swap_if` takes (expected, new)."""

    result: Var
    op: Literal["load", "swap", "add", "swap_if"]
    place: Place
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class Local:
    """Room on the stack for `count` values of `lanes` elements. One that is only used whole stays in a register."""

    result: Var
    dtype: DType
    lanes: int
    count: int


@dataclass(frozen=True)
class Bind:
    """Gives a symbol an int64 value until the end of the block. The value must lie within the symbol's bounds."""

    symbol: Symbol
    value: Expr


@dataclass(frozen=True)
class Call:
    """Calls a function or an LLVM intrinsic by name, or a function through a pointer."""

    result: Var | None
    callee: str | Expr
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class For:
    """Counts `index` from its first value to its last."""

    index: Symbol
    body: Block


@dataclass(frozen=True)
class Forever:
    body: Block


@dataclass(frozen=True)
class Break:
    """Leaves the innermost For or Forever."""


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Return:
    value: Expr


Statement = Load | Store | Prefetch | Atomic | Local | Bind | Call | For | Forever | Break | If | Return
Block = tuple[Statement, ...]


@dataclass(frozen=True)
class Function:
    """Returns a zero of its result type if it runs off its end."""

    name: str
    params: tuple[Var, ...]
    result: DType
    body: Block
