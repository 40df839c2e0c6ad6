"""Random numbers. Each is a hash of a key and its own position, so they come out the same on any number of threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensmith import sym
from tensmith.dtypes import DType, float32, float64, int32, int64, uint64
from tensmith.graph import Kind, Op, TensorType, Value, apply, constant
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.ops.arithmetic import add, div, less, minimum, mul, sub, where
from tensmith.ops.cumulative import accumulate
from tensmith.ops.elementwise import Like, as_result, as_value, cast, elementwise, widen
from tensmith.ops.reductions import reduce, softmax
from tensmith.ops.requirements import expect_rank
from tensmith.ops.views import iota, narrow, reshape, unsqueeze
from tensmith.sym import Dim

_GOLDEN = 0x9E3779B97F4A7C15  # this and the constants in `_mix` are SplitMix64's


@dataclass(frozen=True)
class Entropy(Op):
    """A new key from the operating system, each time it runs."""

    kind = Kind.OPAQUE
    pure = False

    def infer(self) -> TensorType:
        return TensorType(uint64, ())


def _mix(x: Expr) -> Expr:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _unit(key: Expr, position: Expr, dtype: DType) -> Expr:
    """From 0 up to but not including 1, with every bit of the mantissa random."""
    bits, whole = (53, int64) if dtype == float64 else (24, int32)
    number = _mix(_mix(key + _GOLDEN) + e.cast(position, uint64) * _GOLDEN) >> (64 - bits)
    return e.cast(e.cast(number, whole), dtype) * 2.0**-bits


@elementwise
def _uniform(key: Expr, position: Expr, *, dtype: DType) -> Expr:
    return _unit(key, position, dtype)


@elementwise
def _normal(key: Expr, position: Expr, *, dtype: DType) -> Expr:
    """The transform of Box and Muller."""
    radius = e.apply("sqrt", -2 * e.apply("log", 1 - _unit(key, 2 * position, dtype)))
    return radius * e.apply("cos", math.tau * _unit(key, 2 * position + 1, dtype))


def _stream(shape: Sequence[Dim], seed: int | None) -> tuple[Value, Value]:
    key = apply(Entropy()) if seed is None else constant(seed % 2**64, uint64)
    return key, reshape(iota(sym.product(shape)), shape)


def random_uniform(
    shape: Sequence[Dim], dtype: DType = float32, low: float = 0.0, high: float = 1.0, seed: int | None = None
) -> Value:
    """With a seed, this and the functions below give the same numbers at every run."""
    return cast(add(mul(_uniform(*_stream(shape, seed), dtype=dtype.arithmetic), high - low), low), dtype)


def random_normal(
    shape: Sequence[Dim], dtype: DType = float32, mean: float = 0.0, deviation: float = 1.0, seed: int | None = None
) -> Value:
    return cast(add(mul(_normal(*_stream(shape, seed), dtype=dtype.arithmetic), deviation), mean), dtype)


def bernoulli(chances: Value, seed: int | None = None) -> Value:
    return less(random_uniform(chances.shape, chances.dtype.arithmetic, seed=seed), widen(chances))


def dropout(x: Value, ratio: Like, seed: int | None = None) -> tuple[Value, Value]:
    """(x with that share of it zeroed and the rest scaled up, whether each element was kept)."""
    share = sub(1, cast(reshape(as_value(ratio), ()), x.dtype.arithmetic))
    kept = less(random_uniform(x.shape, share.dtype, seed=seed), share)
    return as_result(where(kept, div(widen(x), share), 0), x.dtype), kept


def multinomial(logits: Value, samples: Dim, seed: int | None = None) -> Value:
    """[batch, samples] classes, drawn with replacement by the softmax of [batch, classes]."""
    expect_rank(logits, 2, "the logits")
    batch, classes = logits.shape
    bounds = accumulate("add", cast(softmax(widen(logits)), float64), 1)
    draws = mul(random_uniform((batch, samples), float64, seed=seed), narrow(bounds, 1, classes - 1, 1))
    beyond = reduce("add", cast(less(unsqueeze(draws, [2]), unsqueeze(bounds, [1])), int64), [2], keepdims=False)
    return minimum(sub(classes, beyond), classes - 1)
