"""The kernels with NEON, under qemu. Each build holds many of them, since starting an emulated program is slow."""

import re

import kernel_cases as cases
import numpy as np
import onnx_text
import pytest
import quantized_cases as quantized
from emulated import Program
from graphs import conv, traced
from onnx import numpy_helper
from onnx_text import floats, oracle
from random_plans import random_plan, seeds
from twins import Case, assert_close

import tensmith as ts
from tensmith import compiler, ops
from tensmith.dtypes import int32
from tensmith.graph import GraphBuilder
from tensmith.plan import make_plan

CPUS = ["cortex-a72", "cortex-a76"]
OPERATORS = """(float[batch, 3, 22, width] image, float[batch, length, 24] tokens, uint8[length, 70] bytes)
=> (float[] features, float[] attended, float[] functions, float16[] halves,
    int32[] products, int32[] sums, int64[] best)
<int64[1] last = {-1}, int64[1] three = {3}, float scale = {0.2}> {
    stem = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (image, w_stem)
    active = Relu (stem)
    wide = Conv <pads = [1, 1, 1, 1]> (active, w_wide)
    each = Conv <pads = [1, 1, 1, 1], group = 34> (wide, w_each)
    smooth = HardSwish (each)
    features = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (smooth)

    normal = LayerNormalization (tokens, gain)
    queries = MatMul (normal, w_query)
    keys = Transpose <perm = [0, 2, 1]> (tokens)
    scores = MatMul (queries, keys)
    scaled = Mul (scores, scale)
    weights = Softmax (scaled)
    attended = MatMul (weights, tokens)

    a = Erf (tokens)  b = Tanh (tokens)  c = Exp (tokens)  d = Log (c)  e = Sin (tokens)  f = Sqrt (c)
    g = Round (tokens)  h = Pow (c, scale)  i = Sigmoid (tokens)  j = Atan (tokens)
    functions = Concat <axis = 0> (a, b, c, d, e, f, g, h, i, j)
    halves = Cast <to = 10> (tokens)

    products = MatMulInteger (bytes, w_bytes)
    sums = ReduceSum (products, last)
    values, best = TopK (tokens, three)
}"""
WEIGHTS = {
    "w_stem": (32, 3, 3, 3),
    "w_wide": (34, 32, 3, 3),
    "w_each": (34, 1, 3, 3),
    "w_query": (24, 24),
    "gain": (24,),
}
DRAWS = [cases.matmul, cases.conv, cases.winograd, cases.depthwise, cases.pool, cases.image_chain, cases.formula]


@pytest.mark.parametrize("cpu", CPUS)
def test_operators_agree_with_onnx_runtime(cpu, tmp_path):
    rng, proto = np.random.default_rng(0), onnx_text.model(OPERATORS)
    constants = {name: floats(*shape) / 6 for name, shape in WEIGHTS.items()}
    constants["w_bytes"] = rng.integers(-64, 64, (70, 21), np.int8)  # ONNX Runtime's AVX2 kernel saturates on larger
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    program, expected = Program(ts.compile(proto, target=cpu), tmp_path, cpu), oracle(proto)
    kernels = " ".join(f"{kernel.name} {kernel.config}" for kernel in program.model.artifact.kernels)
    assert all(name in kernels for name in ("conv", "winograd", "depthwise", "matmul", "attention")), kernels
    for threads, batch, width, length in [(1, 1, 9, 3), (4, 2, 37, 45)]:
        feeds = {"image": floats(batch, 3, 22, width), "tokens": floats(batch, length, 24)}
        feeds["bytes"] = rng.integers(0, 256, (length, 70), np.uint8)
        for result, wanted in zip(program.run(feeds, threads), expected(*feeds.values()), strict=True):
            assert_close(result, wanted.astype(np.float64) if wanted.dtype.kind == "f" else wanted)


@pytest.mark.parametrize("seed", seeds(2))
def test_random_shapes_and_configs_agree_with_numpy(seed, tmp_path):
    rng, cpu = np.random.default_rng(seed), CPUS[seed % 2]
    with GraphBuilder() as builder:
        case = Case(rng, builder)
        outputs = [twin for draw in DRAWS for twin in draw(case)]
        graph = compiler.prepare(builder.finish([twin.value for twin in outputs]))
    plan = random_plan(rng, graph, ts.get_target(cpu, 3), prefer={"matmul", "conv", "winograd", "depthwise", "chain"})
    program = Program(ts.Model(compiler.build(graph, plan)), tmp_path, cpu)
    for spoil in (False, True):
        feeds = case.feeds(graph, spoil)
        for result, twin in zip(program.run(feeds, threads=3), outputs, strict=True):
            with np.errstate(all="ignore"):
                assert_close(result, twin.of(dict(feeds)))


@pytest.mark.parametrize("seed", seeds(4))
def test_quantized_products_follow_the_specification(seed, tmp_path):
    forms = [quantized.integer, quantized.qdq, quantized.dynamic, quantized.qlinear]
    draws = [quantized.conv, quantized.matmul, quantized.depthwise]
    net, cpu = quantized.Net([seed]), CPUS[seed % 2]
    output, expected = forms[seed // 2 % 4](net, draws[seed % 3])
    (result,) = Program(ts.compile(net.model(output), target=cpu), tmp_path, cpu).run(net.feeds)
    quantized.assert_as_specified(result, expected)


def test_products_multiply_by_element_and_hot_loops_keep_their_sums_in_registers():
    graph = traced(lambda x: conv(conv(conv(x, 64, 1), 64, groups=64), 64, 1), x=(1, 64, 28, 28))
    text = compiler.show(graph, make_plan(graph, ts.get_target("cortex-a72", 2)), "asm")
    loops = [block for block in text.split("\n.LBB") if block.count("fmla") >= 40]
    assert any(len(re.findall(r"fmla.*\.s\[\d\]", block)) >= 30 for block in loops)
    assert any(block.count("fmla") >= 100 for block in loops), "the depthwise row"
    for block in loops:  # a depthwise row may fetch a few of its nine weights again
        assert len(re.findall(r"q\d+, \[sp", block)) <= (9 if block.count("fmla") >= 100 else 0)


def test_the_dot_product_instruction_is_exact_and_subnormals_are_kept(tmp_path):
    right = np.random.default_rng(0).integers(-128, 128, (67, 19), np.int8)

    def model(left, tiny):
        summed = ops.matmul(tiny, ts.constant(np.ones((16, 16), np.float32)))
        return ops.matmul(left, ts.constant(right), total=int32), summed, ops.mul(tiny, 2.0)

    graph, target = traced(model, left=((13, 67), np.int8), tiny=(8, 16)), ts.get_target("cortex-a76")
    assert "sdot" in compiler.show(graph, make_plan(graph, target), "asm")
    left, tiny = (
        np.random.default_rng(1).integers(-128, 128, (13, 67), np.int8),
        np.full((8, 16), 2.0**-140, np.float32),
    )
    program = Program(ts.Model(compiler.compile_graph(graph, target)), tmp_path, "cortex-a76")
    products, summed, doubled = program.run({"left": left, "tiny": tiny}, threads=1)
    np.testing.assert_array_equal(products, left.astype(np.int32) @ right)
    assert (summed == 2.0**-136).all() and (doubled == 2.0**-139).all()
