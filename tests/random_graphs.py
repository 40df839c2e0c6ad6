"""Seeded random ONNX graphs, with shared values, broadcasts, odd, empty and open shapes, and NaN.

`python tests/random_graphs.py FIRST STOP` checks a range of seeds. The oracle is onnx.reference, and where that
disagrees, ONNX Runtime: each has wrong answers of its own.
"""

import sys
import warnings
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper, printer
from onnx.reference import ReferenceEvaluator
from onnx_text import oracle

import tensmith as ts

OPSET = 22
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33]
LARGEST = 1000  # keeps rounding errors from growing past the tolerance
RECIPES = []


@dataclass
class Tensor:
    """An `exact` one has met no rounding, so it can feed a comparison or a division and get the same answer anywhere."""

    name: str
    value: np.ndarray
    exact: bool


class UnfitError(Exception):
    """The recipe does not suit the tensors that it drew."""


class Generator:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.inputs, self.weights, self.nodes, self.pool = [], [], [], []
        self.input([self.size() for _ in range(self.pick([0, 1, 2, 2, 3, 3, 4, 4, 4]))])
        for _ in range(self.between(2, 14)):
            try:
                self.pool.append(self.pick(RECIPES)(self, self.recent()))
            except UnfitError:
                continue
        self.outputs = list({x.name: x for x in (self.pool[-1], self.pick(self.pool), self.pick(self.pool))}.values())

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def between(self, first, last):
        return int(self.rng.integers(first, last + 1))

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self):
        return 0 if self.chance(0.02) else self.pick(SIZES)

    def axis(self, x):
        need(x.value.ndim)
        return self.between(-x.value.ndim, x.value.ndim - 1)

    def recent(self):
        return self.pool[-1] if self.chance(0.7) else self.pick(self.pool)

    def numbers(self, shape):
        return np.asarray(self.rng.integers(-8, 9, shape) / 4, np.float32)

    def input(self, shape):
        value = self.numbers(shape)
        if value.size and self.chance(0.15):
            value.flat[self.rng.integers(value.size)] = np.nan
        self.inputs.append(Tensor(f"x{len(self.inputs)}", value, True))
        self.pool.append(self.inputs[-1])
        return self.inputs[-1]

    def weight(self, value):
        self.weights.append(Tensor(f"w{len(self.weights)}", np.asarray(value), True))
        return self.weights[-1]

    def operand(self, shape):
        """An earlier tensor of this shape, a new input or a weight."""
        earlier = [x for x in self.pool if x.value.shape == tuple(shape)]
        if earlier and self.chance(0.6):
            return self.pick(earlier)
        return self.input(shape) if self.chance(0.4) else self.weight(self.numbers(shape))

    def partner(self, x):
        """An operand that broadcasts against `x`."""
        shape = [1 if self.chance(0.25) else self.size() if n == 1 else n for n in x.value.shape]
        return self.operand(x.value.shape if self.chance(0.4) else shape[self.between(0, len(shape)) :])

    def node(self, op, *inputs, rounds=False, **attributes):
        inputs = [x if isinstance(x, Tensor) else self.weight(np.int64(x)) for x in inputs]
        node = helper.make_node(op, [x.name for x in inputs], [f"v{len(self.nodes)}"], **attributes)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (value,) = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, {x.name: x.value for x in inputs})
        finite = np.asarray(value, np.float64)[np.isfinite(value)]
        need(value.size <= 40_000 and value.ndim <= 5 and np.all(abs(finite) < LARGEST))
        self.nodes.append(node)
        exact = not rounds and all(x.exact for x in inputs) and not np.any(finite * 64 % 1)
        return Tensor(node.output[0], np.asarray(value), exact)

    def model(self):
        def dim(size):
            return self.pick([size, f"d{size}", f"d{size}", None]) if dynamic else size

        dynamic = self.chance(0.5)
        inputs = [helper.make_tensor_value_info(x.name, 1, list(map(dim, x.value.shape))) for x in self.inputs]
        outputs = [helper.make_tensor_value_info(x.name, 1, None) for x in self.outputs]
        weights = [numpy_helper.from_array(x.value, x.name) for x in self.weights]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


def need(condition):
    if not condition:
        raise UnfitError


def recipe(weight):
    return lambda function: RECIPES.extend([function] * weight)


@recipe(3)
def unary(g, x):
    if g.chance(0.4):
        return g.node(g.pick(["Neg", "Abs", "Relu", *["Floor", "Round", "Sign"] * x.exact]), x)
    smooth = ["Tanh", "Sigmoid", "Erf", "HardSwish", "Gelu", "Elu", "LeakyRelu"]
    return g.node(g.pick(smooth + ["Exp", "Sin", "Sqrt"] * x.exact), x, rounds=True)


@recipe(6)
def binary(g, x):
    a, b = g.rng.permutation([x, g.partner(x)])
    op = g.pick(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", *["Div"] * bool(b.exact and b.value.all())])
    return g.node(op, a, b, rounds=op == "Div")


@recipe(1)
def select(g, x):
    other = g.partner(x)
    need(x.exact and other.exact)
    condition = g.node(g.pick(["Less", "GreaterOrEqual", "Equal"]), x, other)
    return g.node("Where", condition, x, g.weight(g.numbers(()))) if g.chance(0.5) else g.node("Cast", condition, to=1)


@recipe(1)
def convert(g, x):
    need(x.exact and np.isfinite(x.value).all())
    narrow = g.node("Cast", x, to=g.pick([5, 6, 7, 9, 10, 11]))
    return g.node("Cast", g.node("Transpose", narrow) if g.chance(0.5) else narrow, to=1)


@recipe(3)
def transpose(g, x):
    need(x.value.ndim > 1)
    return g.node("Transpose", x, perm=g.rng.permutation(x.value.ndim).tolist())


@recipe(3)
def reshape(g, x):
    if g.chance(0.3):
        return g.node("Unsqueeze", x, [g.between(0, x.value.ndim)])
    need(x.value.size)
    if g.chance(0.4):
        return g.node("Flatten", x, axis=g.axis(x))
    kept = g.between(0, x.value.ndim)
    rest = int(np.prod(x.value.shape[kept:]))
    return g.node("Reshape", x, [0] * kept + [g.pick([n for n in range(1, 34) if rest % n == 0]), -1])


@recipe(2)
def slice_(g, x):
    axis, step = g.axis(x), g.pick([1, 1, 2, -1, -3])
    size = x.value.shape[axis]
    start, stop = sorted([g.between(0, size), g.between(0, size + 1)], reverse=step < 0)
    return g.node("Slice", x, [start - size if start < size and g.chance(0.3) else start], [stop], [axis], [step])


@recipe(2)
def concat(g, x):
    axis, shape = g.axis(x), list(x.value.shape)
    shape[axis] = g.pick([shape[axis], g.size()])
    return g.node("Concat", *g.rng.permutation([x, g.operand(shape), x][: g.between(2, 3)]), axis=axis)


@recipe(1)
def pad(g, x):
    need(x.value.size and x.value.ndim)
    mode = g.pick(["constant", "edge", "reflect", "wrap"])
    return g.node("Pad", x, [g.between(0, min(2, n - 1)) for n in x.value.shape * 2], mode=mode)


@recipe(1)
def spread(g, x):
    need(x.value.ndim)
    if g.chance(0.5):
        return g.node("Tile", x, [g.pick([1, 1, 2, 3]) for _ in x.value.shape])
    return g.node("Expand", x, g.node("Shape", g.partner(x)) if g.chance(0.5) else [2, *x.value.shape])


@recipe(1)
def gather(g, x):
    need(size := x.value.shape[axis := g.axis(x)])
    if g.chance(0.5):
        return g.node("Gather", x, g.rng.integers(-size, size, g.pick([(), (3,), (2, 5)])), axis=axis)
    need(x.value.size and size <= 32)  # the reference stands on np.choose
    return g.node("GatherElements", x, g.rng.integers(0, size, x.value.shape), axis=axis % x.value.ndim)


@recipe(3)
def reduce(g, x):
    op = g.pick(["ReduceSum", "ReduceMax", "ReduceMin", *["ReduceMean", "ReduceL2"] * bool(x.value.size)])
    axes = sorted({g.axis(x) % x.value.ndim for _ in range(g.between(1, 2))})
    need(x.value.size or op == "ReduceSum")
    return g.node(op, x, axes, keepdims=int(g.chance(0.6)), rounds=op in ("ReduceMean", "ReduceL2"))


@recipe(2)
def normalize(g, x):
    axis = g.axis(x)
    need(x.value.size)
    if g.chance(0.5):
        return g.node(g.pick(["Softmax", "LogSoftmax"]), x, axis=axis, rounds=True)
    scale, bias = (g.weight(g.numbers(x.value.shape[axis:])) for _ in range(2))
    return g.node("LayerNormalization", x, scale, bias, axis=axis, epsilon=0.25, rounds=True)


@recipe(3)
def matmul(g, x):
    need(x.value.ndim)
    batch = [1 if g.chance(0.3) else n for n in x.value.shape[:-2]] if g.chance(0.5) else []
    if x.value.ndim > 1 and g.chance(0.25):
        return g.node("MatMul", g.operand([*batch, g.size(), x.value.shape[-2]]), x)
    return g.node("MatMul", x, g.operand([*batch, x.value.shape[-1], g.size()]))


@recipe(4)
def window(g, x):
    need(x.value.ndim >= 3 and x.value.size)
    size = [g.between(1, min(n, 3)) for n in x.value.shape[2:]]
    attributes = {"strides": [g.pick([1, 1, 2]) for _ in size], "pads": [g.between(0, n - 1) for n in size * 2]}
    if g.chance(0.25):
        need(x.value.size < 2000 and not np.isnan(x.value).any())  # the reference's pools pad with NaN, and are slow
        return g.node("AveragePool", x, kernel_shape=size, rounds=True, **attributes)
    channels = x.value.shape[1]
    groups = g.pick([1, 1, *(n for n in (2, channels) if channels % n == 0)])
    filters = groups * (g.pick(SIZES) if groups < 3 else g.pick([1, 1, 2]))
    weights = g.weight(g.numbers([filters, channels // groups, *size]))
    return g.node("Conv", x, weights, *[g.weight(g.numbers([filters]))][: g.between(0, 1)], group=groups, **attributes)


def agree(result, expected):
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return result.shape == expected.shape and np.allclose(result, expected, 0, 2e-4 * scale, equal_nan=True)


def check(seed):
    generator = Generator(seed)
    model, inputs = generator.model(), [x.value for x in generator.inputs]
    try:
        results = ts.compile(model).run({x.name: x.value for x in generator.inputs})
        for position, (result, output) in enumerate(zip(results, generator.outputs, strict=True)):
            assert agree(result, output.value) or agree(result, oracle(model)(*inputs)[position]), output.name
    except Exception as error:
        error.add_note(f"seed {seed}, shapes {[x.shape for x in inputs]}\n{printer.to_text(model)}")
        raise


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:]))
    for seed in seeds:
        check(seed)
    print(f"{len(seeds)} graphs agree")
