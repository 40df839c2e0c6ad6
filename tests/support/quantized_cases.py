"""Seeded quantised ONNX models, each with the specification's result in exact integers and float64."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper
from random_plans import pick

SIZES = [1, 2, 3, 4, 5, 8, 17, 32, 70]


@dataclass(frozen=True)
class Levels:
    """A quantised tensor: the names of its levels, scale and zero point, and what each holds, ready to broadcast."""

    names: list[str]
    levels: np.ndarray
    scale: np.ndarray
    zero: np.ndarray
    axis: int = 0
    unrounded: np.ndarray | None = None

    @property
    def steps(self):
        return self.levels.astype(np.int64) - self.zero

    @property
    def real(self):
        return self.steps * self.scale.astype(np.float64)


def assert_as_specified(result, expected):
    """Sums are exact. A level may be the further of two only if the real value is all but halfway between them."""
    if isinstance(expected, Levels):
        assert (result.dtype, result.shape) == (expected.levels.dtype, expected.levels.shape)
        np.testing.assert_allclose(result, expected.unrounded, rtol=0, atol=0.51)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)


class Net:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.stored, self.feeds = [], [], {}

    def pick(self, *options):
        return pick(self.rng, options)

    def tensor(self, array, fed=False):
        name = f"t{len(self.stored) + len(self.feeds)}"
        if fed:
            self.feeds[name] = np.asarray(array)
        else:
            self.stored.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"y{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def model(self, output):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        graph = helper.make_graph(self.nodes, "g", inputs, [helper.make_empty_tensor_value_info(output)], self.stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def integers(self, dtype, shape):
        """Often at the ends of the range, where an instruction that saturates would."""
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        anywhere = self.rng.integers(low, high, shape, endpoint=True)
        ends = np.where(self.rng.random(shape) < self.pick(0.1, 0.9), low, high)
        return np.where(self.rng.random(shape) < self.pick(0, 0.2, 0.9), ends, anywhere).astype(dtype)

    def levels(self, shape, axis=None, fed=False, zero_fed=False):
        """With a scale and a zero point for each position on `axis`, or one of each."""
        dtype, count = self.pick(np.int8, np.uint8), () if axis is None else (shape[axis],)
        middle = np.full(count, 0 if dtype == np.int8 else 128, dtype)
        zero = self.pick(middle, self.integers(dtype, count))
        levels, scale = self.integers(dtype, shape), self.rng.uniform(0.005, 0.05, count).astype(np.float32)
        names = [self.tensor(levels, fed), self.tensor(scale), self.tensor(zero, zero_fed)]
        spread = [n if i == axis else 1 for i, n in enumerate(shape)]
        return Levels(names, levels, scale.reshape(spread), zero.reshape(spread), axis or 0)

    def dequantize(self, x):
        return self.node("DequantizeLinear", *x.names, axis=x.axis)

    def result_for(self, real, scale=None):
        """Levels for `real` whose range cuts a little off. Their own name is left for the node that makes them."""
        dtype = self.pick(np.int8, np.uint8)
        scale, zero = scale or np.float32(np.abs(real).max() / 150 or 1), self.integers(dtype, ())
        levels, unrounded = (
            np.clip(steps + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
            for steps in (np.rint(real / scale), real / scale)
        )
        return Levels(["", self.tensor(scale), self.tensor(zero)], levels.astype(dtype), scale, zero, 0, unrounded)

    def quantize(self, name, real, scale=None):
        y = self.result_for(real, scale)
        y.names[0] = self.node("QuantizeLinear", name, *y.names[1:])
        return y


def convolve(x, w, strides, dilations, pads, group):
    rank = x.ndim - 2
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    reach = [(n - 1) * gap + 1 for n, gap in zip(w.shape[2:], dilations, strict=True)]
    seen = sliding_window_view(padded, reach, range(2, x.ndim))[
        :, :, *(slice(None, None, n) for n in strides + dilations)
    ]
    space = seen.shape[2 : x.ndim]
    seen = seen.reshape(len(x), group, w.shape[1], np.prod(space), -1)
    total = np.einsum("ngcpt,goct->ngop", seen, w.reshape(group, len(w) // group, w.shape[1], -1))
    return total.reshape(len(x), len(w), *space)


@dataclass(frozen=True)
class Product:
    """`kind` is "Conv" or "MatMul", and `spread` the shape of a value for each output channel."""

    kind: str
    x: Levels
    w: Levels
    attributes: dict
    spread: tuple[int, ...]

    def of(self, x, w):
        return convolve(x, w, **self.attributes) if self.kind == "Conv" else x @ w


def conv(net, zero_fed=False, groups=None, depth=None):
    rank, groups = net.pick(1, 2, 2, 2), groups or net.pick(1, 1, 1, 3)
    depth, columns = (depth, 1) if depth else (net.pick(*SIZES), net.pick(*SIZES))
    window, strides, dilations = (
        [net.pick(*options) for _ in range(rank)] for options in ([1, 3], [1, 1, 2], [1, 1, 2])
    )
    pads = [net.pick(0, n // 2, 2) for n in window * 2]
    shape = (net.pick(1, 2), groups * depth, *(net.pick(5, 9, 20) for _ in range(rank)))
    x = net.levels(shape, fed=True, zero_fed=zero_fed)
    w = net.levels((groups * columns, depth, *window), net.pick(None, 0))
    attributes = {"strides": strides, "dilations": dilations, "pads": pads, "group": groups}
    return Product("Conv", x, w, attributes, (-1, *[1] * rank))


def depthwise(net, zero_fed=False):
    return conv(net, zero_fed, net.pick(2, 16, 24, 70), 1)


def matmul(net, zero_fed=False, right_fed=False):
    rows, depth, columns = net.pick(*SIZES), net.pick(*SIZES, 300, 1100), net.pick(*SIZES)
    x = net.levels((*net.pick((), (2,)), rows, depth), fed=True, zero_fed=zero_fed)
    w = net.levels((depth, columns), net.pick(None, 1), fed=right_fed)
    return Product("MatMul", x, w, {}, (-1,))


def matmul_of_activations(net, zero_fed=False):
    return matmul(net, zero_fed, right_fed=True)


def integer(net, draw):
    """MatMulInteger or ConvInteger."""
    p = draw(net, zero_fed=net.pick(False, True))
    name = net.node(f"{p.kind}Integer", p.x.names[0], p.w.names[0], p.x.names[2], p.w.names[2], **p.attributes)
    return name, p.of(p.x.steps, p.w.steps).astype(np.int32)


def qlinear(net, draw):
    """QLinearMatMul or QLinearConv."""
    p = draw(net)
    total, bias = p.of(p.x.steps, p.w.steps), []
    if p.kind == "Conv":
        steps = net.rng.integers(-9000, 9000, len(p.w.levels), np.int32)
        total, bias = total + steps.reshape(p.spread), [net.tensor(steps)]
    y = net.result_for(total * p.x.scale.astype(np.float64) * p.w.scale.reshape(p.spread))
    return net.node(f"QLinear{p.kind}", *p.x.names, *p.w.names, *y.names[1:], *bias, **p.attributes), y


def _layer(net, draw):
    p = draw(net)
    real, name = p.of(p.x.real, p.w.real), net.node(p.kind, net.dequantize(p.x), net.dequantize(p.w), **p.attributes)
    bias = net.rng.standard_normal(real.shape[-len(p.spread)], np.float32).reshape(p.spread)
    return net.node("Add", name, net.tensor(bias)), real + bias


def _activated(net, name, real):
    match net.pick("Relu", "Clip", "Tanh", None):
        case "Relu":
            return net.node("Relu", name), np.maximum(real, 0)
        case "Clip":
            return net.node("Clip", name, net.tensor(np.float32(-1)), net.tensor(np.float32(6))), real.clip(-1, 6)
        case "Tanh":
            return net.node("Tanh", name), np.tanh(real)
    return name, real


def qdq(net, draw):
    """A float layer between DequantizeLinear and QuantizeLinear, perhaps with a residual."""
    name, real = _layer(net, draw)
    if net.pick(False, True):
        residual = net.levels(real.shape, fed=True)
        name, real = net.node("Add", name, net.dequantize(residual)), real + residual.real
    y = net.quantize(*_activated(net, name, real))
    return y.names[0], y


def residual(net, draw):
    """A layer that is quantised before its residual is added. Its scales are powers of two, so it has ties."""
    p = draw(net)
    x, w = (replace(y, scale=np.full_like(y.scale, 2**-7)) for y in (p.x, p.w))
    for y in (x, w):
        y.names[1] = net.tensor(y.scale.reshape(-1 if y.scale.size > 1 else ()))
    real = p.of(x.real, w.real)
    name = net.node(p.kind, net.dequantize(x), net.dequantize(w), **p.attributes)
    y, other = net.quantize(name, real, np.float32(2**-5)), net.levels(real.shape, fed=True)
    total = net.node("Add", net.dequantize(y), net.dequantize(other))
    y = net.quantize(*_activated(net, total, y.real + other.real))
    return y.names[0], y


def activation(net, shape):
    """SiLU, quantised after each of its two steps."""
    x = net.levels(shape, fed=True)
    gate = net.quantize(net.node("Sigmoid", net.dequantize(x)), 1 / (1 + np.exp(-x.real)))
    y = net.quantize(net.node("Mul", net.dequantize(x), net.dequantize(gate)), x.real * gate.real)
    return y.names[0], y


def dynamic(net, draw):
    """DynamicQuantizeLinear, then an integer product. The input lies on levels, so that none of it is near a tie."""
    p = draw(net)
    zero = net.pick(0, 37, 255)
    steps = net.integers(np.uint8, p.x.levels.shape).astype(np.int64)
    steps.flat[0], steps.flat[-1] = 0, 255
    steps = (steps - zero) * (steps.size > 1)
    levels, _, found = net.node("DynamicQuantizeLinear", net.tensor(np.float32(steps * 0.03), fed=True), outputs=3)
    name = net.node(f"{p.kind}Integer", levels, p.w.names[0], found, p.w.names[2], **p.attributes)
    return name, p.of(steps, p.w.steps).astype(np.int32)
