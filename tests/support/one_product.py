"""A model of one matrix multiplication with constant weights, and the kernels that it was given."""

import numpy as np

import tensmith as ts
from tensmith import ops
from tensmith.autotune import ApplyConfig, Choice
from tensmith.graph import GraphBuilder, constant


def product(weights, rows=24, **options):
    with GraphBuilder() as builder:
        graph = builder.finish([ops.matmul(builder.input("x", (rows, len(weights))), constant(np.float32(weights)))])
    return ts.compile(graph, **options)


def implementations(model):
    return {kernel.config.split()[0] for kernel in model.artifact.kernels}


def on_microkernel(name, weights, rows=24, **options):
    tile = {"rows": min(rows, 4), "vectors": 2, "depth": 512, "unroll": 2, "prefetch": True, "microkernel": name}
    with ApplyConfig(Choice("matmul", tile | {"task_rows": rows, "task_columns": 64, "by_rows": False})):
        model = product(weights, rows, **options)
    assert implementations(model) == {f"matmul_{name}"}
    return model
