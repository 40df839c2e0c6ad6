"""Activation functions."""

import math

from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.ops.elementwise import elementwise


@elementwise
def relu(x: Expr) -> Expr:
    return e.maximum(x, 0)


@elementwise
def clip(x: Expr, low: Expr, high: Expr) -> Expr:
    return e.clip(x, low, high)


@elementwise
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + e.apply("exp", -x))


@elementwise
def silu(x: Expr) -> Expr:
    return x / (1 + e.apply("exp", -x))


@elementwise
def tanh(x: Expr) -> Expr:
    return e.apply("tanh", x)


@elementwise
def gelu(x: Expr) -> Expr:
    return x * e.fma(e.apply("erf", x * math.sqrt(0.5)), 0.5, 0.5)
