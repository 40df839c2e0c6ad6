"""Activations that another operator names in an attribute."""

from collections.abc import Callable, Iterator

from tensmith import ops
from tensmith.errors import UnsupportedError
from tensmith.graph import Value

# Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softsign": (ops.softsign, ()),
    "softplus": (ops.softplus, ()),
    "hardswish": (ops.hard_swish, ()),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "elu": (lambda x, alpha: ops.elu(x, alpha=alpha), (1.0,)),
    "selu": (lambda x, alpha, scale: ops.elu(x, alpha=alpha, scale=scale), (1.6732632, 1.050701)),
    "thresholdedrelu": (lambda x, alpha: ops.where(ops.less(alpha, x), x, 0), (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: ops.hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: ops.add(ops.mul(x, alpha), beta), (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: ops.mul(ops.tanh(ops.mul(x, beta)), alpha), (1.0, 1.0)),
    "clip": (ops.clip, (-float("inf"), float("inf"))),
}


def named_activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Callable[[Value], Value]:
    """Takes a first parameter from `alphas` and a second from `betas`, if the activation has them."""
    if name.lower() not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    function, defaults = _ACTIVATIONS[name.lower()]
    parameters = [next(given, default) for given, default in zip((alphas, betas), defaults, strict=False)]
    return lambda x: function(x, *parameters)
