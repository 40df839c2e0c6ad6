"""Sizes, indices and offsets as 64-bit arithmetic."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensmith import sym
from tensmith.codegen.llvm_text import Writer, constant
from tensmith.dtypes import int64
from tensmith.sym import Atom, Dim, Symbol

Term = tuple[tuple[Atom, ...], int]


@dataclass(frozen=True)
class Binding:
    value: str
    depth: int  # of the scope that made it


class Sizes:
    def __init__(self, out: Writer) -> None:
        self.out = out
        self.bindings: dict[Symbol, Binding] = {}

    def value(self, x: Dim, depth: int = -1) -> str:
        """`x`, computed in the open scope at `depth`."""
        return constant(x, int64) if isinstance(x, int) else self.total(x.ordered, depth)

    def total(self, terms: list[Term], depth: int = -1) -> str:
        """Adds the terms of outer scopes first, so that a loop is left with only those that it changes."""
        flags = "nsw " if sum(map(_magnitude, terms)) < 2**63 else ""
        parts = sorted(terms, key=lambda term: max(map(self._depth, term[0]), default=len(self.out.scopes)))
        return self._chain(f"add {flags}", [self._product(term, flags, depth) for term in parts], depth)

    def _product(self, term: Term, flags: str, depth: int) -> str:
        monomial, factor = term
        factors = [self._atom(atom) for atom in sorted(monomial, key=self._depth)]
        if factor != 1 or not factors:
            factors.insert(1, constant(factor, int64))
        return self._chain(f"mul {flags}", factors, depth)

    def _chain(self, operation: str, values: list[str], depth: int) -> str:
        result, *rest = values
        for value in rest:
            result = self.out.reuse(f"{operation}i64 {result}, {value}", depth)
        return result

    def _binding(self, symbol: Symbol) -> Binding:
        if symbol not in self.bindings:
            raise LookupError(f"the symbol {symbol.name} is used where no loop or Bind gives it a value")
        return self.bindings[symbol]

    def _depth(self, atom: Atom) -> int:
        return max((self._binding(symbol).depth for symbol in atom.free), default=0)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self._binding(atom).value
        assert isinstance(atom, sym.Call)
        if atom not in self.out.known:
            depth = self._depth(atom)  # LLVM leaves a division in its loop, for fear of a zero divisor
            self.out.remember(atom, self._call(atom, depth), depth)
        return self.out.known[atom]

    def _call(self, call: sym.Call, depth: int) -> str:
        left, right = self.value(call.left, depth), self.value(call.right, depth)
        if call.op != "//":
            return self._extreme(call.op, left, right, depth)
        if isinstance(call.right, int) and call.right.bit_count() == 1:
            shift = "lshr" if sym.nonnegative(call.left) else "ashr"
            return self.out.reuse(f"{shift} i64 {left}, {call.right.bit_length() - 1}", depth)
        if not isinstance(call.right, int):
            right = self._extreme("max", right, "1", depth)  # whatever its bounds: this may run before they are checked
        if sym.nonnegative(call.left):
            return self.out.reuse(f"udiv i64 {left}, {right}", depth)
        sign = self.out.reuse(f"ashr i64 {left}, 63", depth)  # for a negative a, a // d == ~(~a // d)
        folded = self.out.reuse(f"xor i64 {left}, {sign}", depth)
        quotient = self.out.reuse(f"udiv i64 {folded}, {right}", depth)
        return self.out.reuse(f"xor i64 {quotient}, {sign}", depth)

    def _extreme(self, op: str, left: str, right: str, depth: int) -> str:
        return self.out.reuse(self.out.call(f"@llvm.s{op}.i64", "i64", ("i64", left), ("i64", right)), depth)


def _magnitude(term: Term) -> int:
    """A bound on the term and on any product of some of its factors."""
    monomial, factor = term
    return abs(factor) * math.prod(max(-atom.interval[0], atom.interval[1], 1) for atom in monomial)
