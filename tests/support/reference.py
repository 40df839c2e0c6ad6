"""Runs a graph node by node with the NumPy evaluator: what the graph means, with no kernel involved."""

import numpy as np

from tensmith.compute.evaluate import evaluate, from_array
from tensmith.dtypes import as_dtype
from tensmith.errors import InputError
from tensmith.graph import TensorType
from tensmith.graph.shapes import with_sizes
from tensmith.loops.expr import truth


def run_reference(graph, feeds):
    """For graphs whose operators all have index expressions, or only read sizes."""
    values = {value: np.asarray(feeds[value.name]) for value in graph.inputs}
    sizes = {dim: n for value, array in values.items() for dim, n in zip(value.shape, array.shape, strict=True)}
    for node in graph.nodes:
        arrays = [values.get(value, value.data) for value in node.inputs]
        if node.op.binds:
            sizes.update(zip(node.op.binds, arrays[0].tolist(), strict=True))
            continue
        op = with_sizes(node.op, sizes)
        for requirement in op.requires(*(TensorType(as_dtype(a.dtype), a.shape) for a in arrays)):
            if not truth(requirement.condition):
                raise InputError(requirement.problem)
        values[node.output] = evaluate(op.tensor(with_sizes(node.output.type, sizes), *map(from_array, arrays)))
    return [np.array(values.get(value, value.data)) for value in graph.outputs]
