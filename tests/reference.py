"""Runs a graph node by node with the NumPy evaluator: what the graph means, with no kernel involved."""

from dataclasses import fields, is_dataclass, replace

import numpy as np

from tensmith import sym
from tensmith.compute.evaluate import evaluate, from_array
from tensmith.dtypes import as_dtype
from tensmith.errors import InputError
from tensmith.graph import TensorType
from tensmith.loops.expr import truth


def fixed(x, sizes):
    """`x` with every symbol in it replaced by its value."""
    if isinstance(x, sym.Sym):
        return sym.substitute(x, sizes)
    if isinstance(x, tuple):
        return tuple(fixed(item, sizes) for item in x)
    return replace(x, **{f.name: fixed(getattr(x, f.name), sizes) for f in fields(x)}) if is_dataclass(x) else x


def run_reference(graph, feeds):
    """For graphs whose operators all have index expressions, or only read sizes."""
    values = {value: np.asarray(feeds[value.name]) for value in graph.inputs}
    sizes = {dim: n for value, array in values.items() for dim, n in zip(value.shape, array.shape, strict=True)}
    for node in graph.nodes:
        arrays = [values.get(value, value.data) for value in node.inputs]
        if node.op.binds:
            sizes.update(zip(node.op.binds, arrays[0].tolist(), strict=True))
            continue
        op = fixed(node.op, sizes)
        for requirement in op.requires(*(TensorType(as_dtype(a.dtype), a.shape) for a in arrays)):
            if not truth(requirement.condition):
                raise InputError(requirement.problem)
        values[node.output] = evaluate(op.tensor(fixed(node.output.type, sizes), *map(from_array, arrays)))
    return [np.array(values.get(value, value.data)) for value in graph.outputs]
