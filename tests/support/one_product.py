"""A model of one matrix multiplication with constant weights, and the kernels that it was given."""

import numpy as np

import tensmith as ts
from tensmith import ops
from tensmith.graph import GraphBuilder, constant


def product(weights, rows=24, **options):
    with GraphBuilder() as builder:
        graph = builder.finish([ops.matmul(builder.input("x", (rows, len(weights))), constant(np.float32(weights)))])
    return ts.compile(graph, **options)


def implementations(model):
    return {kernel.config.split()[0] for kernel in model.artifact.kernels}
