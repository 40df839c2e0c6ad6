"""Einstein sums, determinants and Fourier transforms."""

from tensmith import ops
from tensmith.errors import ModelError
from tensmith.frontends.onnx.registry import Node, converter, fixed_size
from tensmith.graph import Value
from tensmith.ops.requirements import expect_rank


@converter("Einsum")
def _einsum(node: Node) -> Value:
    return ops.einsum(node.attribute("equation"), node.rest())


@converter("Det")
def _det(node: Node) -> Value:
    return ops.determinant(node[0])


@converter("DFT")
def _dft(node: Node) -> Value:
    for parts in node[0].shape[-1:]:
        fixed_size(parts, "whether the signal is complex")
    axes = node.integers(2) if node.optional(2) else [node.attribute("axis", -2)]
    if len(axes) != 1:
        raise ModelError(f"it takes one axis, not {axes}")
    length = node.size(1, first=1) if node.optional(1) else None
    return ops.dft(node[0], axes[0], length, bool(node.attribute("inverse")), bool(node.attribute("onesided")))


@converter("STFT")
def _stft(node: Node) -> Value:
    x, window = node[0], node.optional(2)
    x = ops.unsqueeze(x, [2]) if x.rank == 2 else x  # as PyTorch exports a real signal
    expect_rank(x, 3, "the signal")
    length = window.type.size if window else node.size(3, first=1) if node.optional(3) else x.shape[1]
    return ops.stft(x, length, node.size(1, first=1), window, bool(node.attribute("onesided")))


@converter("MelWeightMatrix")
def _mel_weight_matrix(node: Node) -> Value:
    weights = ops.mel_weights(node.size(0, first=1), node.size(1, first=1), node[2], node[3], node[4])
    return ops.cast(weights, node.dtype("output_datatype"))
