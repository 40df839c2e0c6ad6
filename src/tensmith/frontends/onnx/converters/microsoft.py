"""The fused operators that ONNX Runtime's tools write into optimised models, taken apart again."""

from dataclasses import replace

from tensmith import ops
from tensmith.dtypes import int32
from tensmith.frontends.onnx.converters.named_activations import named_activation
from tensmith.frontends.onnx.converters.products import gemm
from tensmith.frontends.onnx.converters.reductions import trailing_axes
from tensmith.frontends.onnx.converters.windows import convolve
from tensmith.frontends.onnx.registry import Node, converter
from tensmith.graph import Value
from tensmith.ops.normalization import scale_and_shift

DOMAIN = "com.microsoft"
_EPSILON = 1e-12


def _plus(x: Value, *addends: Value | None) -> Value:
    """The sum of those that are given, in the arithmetic type."""
    total = ops.widen(x)
    for addend in filter(None, addends):
        total = ops.add(total, ops.widen(addend))
    return total


@converter("FusedMatMul", domain=DOMAIN)
def _fused_matmul(node: Node) -> Value:
    def operand(x: Value, name: str) -> Value:
        x = ops.move_axis(x, 0, -2) if node.attribute(f"transBatch{name}", 0) else x
        return ops.widen(ops.swap_axes(x) if node.attribute(f"trans{name}", 0) and x.rank > 1 else x)

    y = ops.matmul(operand(node[0], "A"), operand(node[1], "B"))
    return ops.as_result(ops.scaled(y, node.attribute("alpha", 1)), node[0].dtype)


@converter("FusedGemm", domain=DOMAIN)
def _fused_gemm(node: Node) -> Value:
    y = gemm(replace(node, attributes={"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0, **node.attributes}))
    alphas, betas = (
        (node.attribute(name) for name in names if name in node.attributes)
        for names in (["activation_alpha"], ["activation_beta", "activation_gamma"])
    )
    return named_activation(node.attribute("activation"), alphas, betas)(y)


@converter("FusedConv", domain=DOMAIN)
def _fused_conv(node: Node) -> Value:
    y = _plus(convolve(node, node[0], node[1], node.optional(2)), node.optional(3))
    if name := node.attribute("activation", ""):
        parameters = iter(node.attribute("activation_params", ()))
        y = named_activation(name, parameters, parameters)(y)
    return ops.as_result(y, node[0].dtype)


@converter("Gelu", "BiasGelu", "FastGelu", domain=DOMAIN)
def _gelu(node: Node) -> Value:
    gelu = ops.gelu_tanh if node.op_type == "FastGelu" else ops.gelu
    return ops.as_result(gelu(_plus(node[0], node.optional(1))), node[0].dtype)


@converter("QuickGelu", domain=DOMAIN)
def _quick_gelu(node: Node) -> Value:
    x, alpha = ops.widen(node[0]), node.attribute("alpha", 1.702)
    return ops.as_result(ops.silu(x) if alpha == 1 else ops.mul(x, ops.sigmoid(ops.mul(x, alpha))), node[0].dtype)


@converter("SimplifiedLayerNormalization")
def _simplified_layer_normalization(node: Node) -> Value:
    return ops.rms_norm(node[0], node[1], trailing_axes(node), node.attribute("epsilon", 1e-5))


@converter("SkipLayerNormalization", domain=DOMAIN)
def _skip_layer_normalization(node: Node) -> list[Value]:
    total, dtype = _plus(node[0], node.optional(4), node[1]), node[0].dtype
    normal, mean, inverse_deviation = ops.standardize(total, [-1], node.attribute("epsilon", _EPSILON))
    y = scale_and_shift(normal, node[2], node.optional(3))
    return [ops.as_result(y, dtype), mean, inverse_deviation, ops.as_result(total, dtype)]


@converter("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def _skip_simplified_layer_normalization(node: Node) -> list[Value | None]:
    total, dtype = _plus(node[0], node.optional(3), node[1]), node[0].dtype
    y = ops.rms_norm(total, node[2], [-1], node.attribute("epsilon", _EPSILON))
    return [ops.as_result(y, dtype), None, None, ops.as_result(total, dtype)]


@converter("EmbedLayerNormalization", domain=DOMAIN)
def _embed_layer_normalization(node: Node) -> list[Value]:
    batch, length = node[0].shape
    positions = ops.gather(node[3], node[8]) if node.optional(8) else ops.narrow(node[3], 0, 0, length)
    total = _plus(ops.gather(node[2], node[0]), positions, node.optional(1) and ops.gather(node[4], node[1]))
    y = ops.layer_norm(total, node[5], node[6], node.attribute("epsilon", _EPSILON))
    words = ops.full([batch], 0, int32)
    if mask := node.optional(7):
        words = ops.reduce("add", ops.cast(ops.equal(mask, 1), int32), [1], keepdims=False)
    return [ops.as_result(y, node[2].dtype), words, ops.as_result(total, node[2].dtype)]
