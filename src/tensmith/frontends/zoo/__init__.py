"""Well-known networks with seeded weights, for trying Tensmith without a download."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tensmith.dtypes import Array
from tensmith.errors import ModelError
from tensmith.frontends.zoo import bert, vision
from tensmith.frontends.zoo.weights import Weights
from tensmith.graph import Graph, GraphBuilder, Value
from tensmith.graph.shapes import Shapes, fix_shapes
from tensmith.runtime.samples import sample_inputs

_SAMPLES = 16
_IMAGE: Shapes = {"x": (1, 3, 224, 224)}
_MODELS: dict[str, tuple[Callable[[GraphBuilder, Weights], dict[str, Value]], Shapes]] = {
    "resnet18": (partial(vision.resnet, vision.basic_block, (2, 2, 2, 2)), _IMAGE),
    "resnet50": (partial(vision.resnet, vision.bottleneck, (3, 4, 6, 3)), _IMAGE),
    "mobilenetv2": (vision.mobilenet_v2, _IMAGE),
    "bert": (partial(bert.bert, 4, 256, 4), {"input_ids": (1, 128)}),  # the sizes of BERT-Mini
    "minilm": (partial(bert.bert, 6, 384, 12), {"input_ids": (1, 128)}),
}
NAMES = tuple(_MODELS)


def get(name: str, shapes: Shapes | None = None) -> Graph:
    """For one 224 by 224 image or 128 tokens, unless `shapes` gives other sizes. None makes an axis dynamic."""
    if name not in NAMES:
        raise ModelError(f"the zoo has no model {name!r}; it has {', '.join(NAMES)}")
    network, usual = _MODELS[name]
    with GraphBuilder() as builder:
        graph = builder.finish(network(builder, Weights()))
    return fix_shapes(graph, shapes or usual)


def samples(graph: Graph) -> list[dict[str, Array]]:
    """Random pixels or words, which are as real as these weights are."""
    rng, usual = np.random.default_rng(0), sample_inputs(graph.input_specs)
    if "x" in usual:
        return [{"x": rng.standard_normal(usual["x"].shape, np.float32)} for _ in range(_SAMPLES)]
    return [usual | {"input_ids": rng.integers(bert.WORDS, size=usual["input_ids"].shape)} for _ in range(_SAMPLES)]
