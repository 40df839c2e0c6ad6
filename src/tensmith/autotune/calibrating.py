"""Runs a model on samples to see what its layers read, and rounds their weights to 8 or 7 bits to suit that."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence

import numpy as np

from tensmith.autotune.builds import Build
from tensmith.dispatch.calibration import Calibration, key_of
from tensmith.dispatch.context import holding
from tensmith.dispatch.records import Machine
from tensmith.dtypes import Array
from tensmith.graph import Graph, Node
from tensmith.kernels.conv.direct import ConvKernel
from tensmith.kernels.gemm.matmul import MatmulKernel
from tensmith.kernels.gemm.microkernels.int8 import Int8Microkernel, block_for
from tensmith.kernels.gemm.quantizing import FEWEST_ROWS, InputStatistics
from tensmith.messages import counted, logger
from tensmith.ops.products import Matmul
from tensmith.ops.windows import Conv
from tensmith.plan.planner import problem_of
from tensmith.runtime.disposable import builds_again
from tensmith.runtime.executable import Feeds
from tensmith.target import Target, get_target
from tensmith.target.description import INT8

_MOST_ROWS = 512  # of a layer's input, from each sample


def calibrate(graph: Graph, target: Target, samples: Sequence[Feeds], seconds: float = math.inf) -> Calibration | None:
    """`graph` is a simplified one. It runs here, whatever the target, on as many samples as there is time for.

    Layers inside a loop or a branch are left out, and None says that there are no others.
    """
    if not samples or not (layers := dict(_quantized_layers(graph, target))):
        return None
    keys = {node: key_of(node.inputs[1].data) for node in layers if node.inputs[1].data is not None}
    weights = {key: _weights(node) for node, key in keys.items()}
    statistics = {key: InputStatistics.empty(w.shape[1], block_for(w.shape[1])) for key, w in weights.items()}
    rng = np.random.default_rng(0)
    for node, x in _layer_inputs(graph, list(layers), samples, seconds):
        statistics[keys[node]].add(_some_rows(np.moveaxis(x, 1, -1) if isinstance(node.op, Conv) else x, rng))
    if (rows := max(x.rows for x in statistics.values())) < FEWEST_ROWS and Machine.of(target).precision == INT8:
        problem = f"no layer read more than {counted(rows, 'finite row')} in them, and one needs {FEWEST_ROWS}"
        logger.warning("the samples are too few to calibrate with: %s. Give more", problem)
    wanted = dict.fromkeys((keys[node], kind) for node, kinds in layers.items() for kind in kinds)
    return Calibration.of({f"{key}-{x.precision}": x.quantize(weights[key], statistics[key]) for key, x in wanted})


def _quantized_layers(graph: Graph, target: Target) -> Iterator[tuple[Node, list[type[Int8Microkernel]]]]:
    """Each with the microkernels that may gain in it."""
    for node in (node for node in graph.nodes if isinstance(node.op, Conv | Matmul) and node.inputs[0].data is None):
        kernel, problem = ConvKernel if isinstance(node.op, Conv) else MatmulKernel, problem_of(node, target)
        able = kernel.microkernels(problem) if kernel.accepts(problem) and node.inputs[1].type.size else []
        if kinds := [x for x in able if issubclass(x, Int8Microkernel) and x.may_gain(kernel.gemm(problem))]:
            yield node, kinds


def _weights(node: Node) -> Array:
    """[taps, depth, columns]"""
    weights = node.inputs[1].data
    assert weights is not None
    return ConvKernel.by_taps(node.op, weights)[0] if isinstance(node.op, Conv) else weights[None]


def _layer_inputs(
    graph: Graph, layers: Sequence[Node], samples: Sequence[Feeds], seconds: float
) -> Iterator[tuple[Node, Array]]:
    outputs = list(dict.fromkeys([*graph.outputs, *(node.inputs[0] for node in layers)]))
    with holding(builds_again, True):
        build = Build(Graph(graph.inputs, graph.nodes, outputs), get_target("host"), {})
    deadline = time.monotonic() + seconds
    for feeds in samples:
        arrays = dict(zip(outputs, build.run(feeds), strict=True))
        yield from ((node, arrays[node.inputs[0]]) for node in layers)
        if time.monotonic() > deadline:
            return


def _some_rows(x: Array, rng: np.random.Generator) -> Array:
    """Of those along the last axis."""
    count = math.prod(x.shape[:-1])
    picks = np.sort(rng.choice(count, min(count, _MOST_ROWS), replace=False))
    return x[np.unravel_index(picks, x.shape[:-1])]
