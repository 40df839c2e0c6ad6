"""How LLVM spells types, constants and names, and a writer for the nested scopes of one function."""

from __future__ import annotations

import re
import struct
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from tensmith.dtypes import ALL, DType, float32

# 16-bit floats are held as their bits, so that LLVM never calls its run-time library for them.
_TYPES = {dtype.name: f"i{dtype.bits}" for dtype in ALL}
_TYPES |= {"bool": "i1", "float32": "float", "float64": "double", "pointer": "ptr"}
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_of(dtype: DType, lanes: int = 1) -> str:
    return vector_of(_TYPES[dtype.name], lanes)


def suffix_of(dtype: DType, lanes: int) -> str:
    """The type as it appears in the name of an overloaded intrinsic."""
    element = _TYPES[dtype.name]
    return ("" if lanes == 1 else f"v{lanes}") + _SUFFIXES.get(element, element)


def global_name(name: str) -> str:
    return '@"' + re.sub(rb"[^\w.]", lambda match: b"\\%02X" % match[0][0], name.encode()).decode() + '"'


def constant(value: float | tuple[float, ...], dtype: DType, lanes: int = 1) -> str:
    if isinstance(value, tuple):
        if lanes == 1:
            return constant(value[0], dtype)
        return "<" + ", ".join(f"{type_of(dtype)} {constant(lane, dtype)}" for lane in value) + ">"
    if lanes > 1:
        return f"splat ({type_of(dtype)} {constant(value, dtype)})"
    if dtype.is_float:
        return _float_constant(struct.pack(">d", value), dtype)
    if dtype.kind == "bool":
        return "true" if value else "false"
    if dtype.kind == "pointer":
        return f"inttoptr (i64 {int(value)} to ptr)" if value else "null"
    half = 1 << dtype.bits - 1
    return str((int(value) + half) % (2 * half) - half)


@lru_cache(1024)
def _float_constant(double: bytes, dtype: DType) -> str:
    """Takes the number as bytes, because 0.0 and -0.0 would be one key."""
    with np.errstate(all="ignore"):
        rounded = np.frombuffer(double, ">f8").astype(dtype.numpy)
    if dtype.size < float32.size:
        return str(rounded.view(np.int16)[0])
    return "0x" + struct.pack(">d", rounded[0]).hex()


@dataclass
class Scope:
    lines: list[str] = field(default_factory=list)
    remembered: list[Hashable] = field(default_factory=list)
    instructions: dict[str, str] = field(default_factory=dict)  # the values of the pure ones, by their text


class Writer:
    """The instructions of one function.

    A scope's lines join its parent's only when it closes. Until then, a line added to the parent lands before the whole
    loop or branch, which is how a value is hoisted.
    """

    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations  # of the whole module, by global name
        self.known: dict[Any, str] = {}  # the values that the open scopes have computed
        self.scope = Scope()
        self.scopes = [self.scope]
        self._count = 0

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.scope.lines.append(f"  {instruction}")

    def compute(self, instruction: str) -> str:
        self._count += 1
        name = f"%v{self._count}"
        self.scope.lines.append(f"  {name} = {instruction}")
        return name

    def reuse(self, instruction: str, depth: int = -1) -> str:
        """The value of a pure instruction in the open scope at `depth`, which computes it once at most."""
        scope = self.scopes[depth]
        if instruction not in scope.instructions:
            name = scope.instructions[instruction] = self.fresh("%v")
            scope.lines.append(f"  {name} = {instruction}")
        return scope.instructions[instruction]

    def remember(self, key: Hashable, value: str, depth: int = -1) -> str:
        self.known[key] = value
        self.scopes[depth].remembered.append(key)
        return value

    def label(self, name: str) -> None:
        self.scope.lines.append(f"{name}:")

    def call(self, name: str, result: str, *args: tuple[str, str]) -> str:
        """The instruction that calls a function with (type, value) pairs. It is declared on the way."""
        if name not in self.declarations:
            types = ", ".join(kind.partition(" align")[0] for kind, _ in args)
            self.declarations[name] = f"declare {result} {name}({types})"
        return call_text(name, result, *args)

    def define_words(self, values: Sequence[int]) -> str:
        """The name of a new constant array in the module."""
        name, items = f"@words.{len(self.declarations)}", ", ".join([f"i64 {value}" for value in values])
        self.declarations[name] = f"{name} = private unnamed_addr constant [{len(values)} x i64] [{items}], align 8"
        return name

    @contextmanager
    def nested(self) -> Iterator[list[str]]:
        """Opens a scope. The caller adds its lines to the parent's afterwards."""
        outer, self.scope = self.scope, Scope()
        self.scopes.append(self.scope)
        yield self.scope.lines
        for key in self.scopes.pop().remembered:
            self.known.pop(key, None)
        self.scope = outer


def call_text(callee: str, result: str, *args: tuple[str, str]) -> str:
    return f"call {result} {callee}({', '.join([f'{kind} {value}' for kind, value in args])})"
