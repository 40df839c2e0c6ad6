"""Puts views around products, or moves them, so that the fast kernels and their epilogues apply."""

from dataclasses import replace

from tensmith import ops, sym
from tensmith.graph import Kind, Value, apply
from tensmith.graph.rewrite import Site
from tensmith.ops.products import Matmul
from tensmith.ops.views import Reshape, Transpose, inverse
from tensmith.ops.windows import Conv

_MOST_COPIES = 8  # more outputs than this fill enough lanes as a group


def flatten_rows(site: Site) -> Value | None:
    """matmul(x[a, b, k], w[k, n]) -> reshape(matmul(x[a * b, k], w))"""
    if not isinstance(site.op, Matmul):
        return None
    x, w = site.inputs
    if max(x.rank, w.rank) == 2 or (w.rank > 2 and w.data is None) or any(size != 1 for size in w.shape[:-2]):
        return None
    flat = apply(site.op, ops.reshape(x, (sym.product(x.shape[:-1]), x.shape[-1])), ops.reshape(w, w.shape[-2:]))
    return ops.reshape(flat, site.op.infer(x.type, w.type).shape)


def repeat_channels(site: Site) -> Value | None:
    """A depthwise convolution with several outputs for each channel -> one with a single output, over copies."""
    if not isinstance(op := site.op, Conv) or site.inputs[1].data is None:
        return None
    x, w = site.inputs
    outputs, depth = site.inputs[1].data.shape[:2]
    if depth != 1 or x.shape[1] != op.groups or not 1 < op.groups < outputs <= _MOST_COPIES * op.groups:
        return None
    return apply(replace(op, groups=outputs), ops.repeat(x, 1, outputs // op.groups), w)


def sink_views(site: Site) -> Value | None:
    """f(view(product), y) -> view(f(product, inverse view(y)))"""
    if site.op.kind != Kind.ELEMENTWISE:
        return None
    result = site.op.infer(*(x.type for x in site.inputs))
    assert not isinstance(result, tuple)
    for x in site.inputs:
        if x.shape == result.shape and isinstance(x.op, Reshape | Transpose) and _ends_epilogue(site, x):
            return _below(site, x, site.inputs)
    return None


def _ends_epilogue(site: Site, value: Value, depth: int = 12) -> bool:
    """Whether `value` is a product's result, with only views and element-wise nodes since, and read nowhere else."""
    if value.op is None or depth == 0 or not site.sole_user_of(value):
        return False
    if isinstance(value.op, Reshape | Transpose) or value.op.kind == Kind.ELEMENTWISE:
        return any(x.type.size == value.type.size and _ends_epilogue(site, x, depth - 1) for x in value.inputs)
    return value.op.kind == Kind.HEAVY


def _below(site: Site, view: Value, operands: tuple[Value, ...]) -> Value:
    if not isinstance(view.op, Reshape | Transpose):
        return apply(site.op, *operands)
    (source,) = view.inputs
    return apply(view.op, _below(site, source, tuple(source if x is view else _undo(view, x) for x in operands)))


def _undo(view: Value, x: Value) -> Value:
    """What `x`, which broadcasts against the view, is on the view's other side."""
    (source,) = view.inputs
    if x.type.size == 1:
        return ops.reshape(x, ())
    x = ops.reshape(x, (1,) * (view.rank - x.rank) + x.shape)
    if isinstance(view.op, Transpose):
        return ops.transpose(x, inverse(view.op.order))
    if source.rank and x.type.size == x.shape[-1] == view.shape[-1] == source.shape[-1]:
        return ops.reshape(x, x.shape[-1:])
    return ops.reshape(ops.expand(x, view.shape), source.shape)


RULES = (flatten_rows, repeat_channels, sink_views)
