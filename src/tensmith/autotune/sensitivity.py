"""Measures what each layer's lower precision costs at a model's outputs, with one build for all layers.

That build computes each layer both ways, and an input of its own picks the result that the model goes on with.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from tensmith import ops
from tensmith.autotune.builds import Build, Choices
from tensmith.autotune.metrics import L2
from tensmith.dispatch.queries import Place
from tensmith.dtypes import bool_
from tensmith.graph import Node, Value, apply, constant
from tensmith.graph.builder import current_builder
from tensmith.graph.rewrite import Root, rewrite
from tensmith.runtime.executable import Feeds

_MOST_SAMPLES = 4


def sensitivities(untuned: Build, lowered: Choices, samples: Sequence[Feeds], seconds: float) -> dict[Place, float]:
    """The square of the relative L2 error that each of these choices causes alone.

    If `seconds` of running are too few for that, neighboring layers are measured together, and share evenly. Layers
    inside a loop or a branch are left out.
    """
    places = sorted((x for x in lowered if len(untuned.sites[x].query.node) == 1), key=lambda place: place.node)
    probe, switches = _probe(untuned, {untuned.graph.nodes[place.node[0]]: place for place in places}, lowered)

    def outputs(sample: Feeds, on: Sequence[Place]) -> list[np.ndarray]:
        return probe.run({**sample, **{name: np.array(place in on) for place, name in switches.items()}})

    if not (places := list(switches)):
        return {}
    outputs(samples[0], ())  # which links it
    begun, exact = time.monotonic(), [outputs(samples[0], ())]
    runs = max(int(seconds / (time.monotonic() - begun + 1e-9)), 2)
    samples = samples[: min(max(runs // len(places), 1), _MOST_SAMPLES)]
    exact += [outputs(sample, ()) for sample in samples[1:]]
    found: dict[Place, float] = {}
    for numbers in np.array_split(range(len(places)), min(runs, len(places))):
        group = [places[number] for number in numbers]
        errors = (L2.of_outputs(outputs(sample, group), right) for sample, right in zip(samples, exact, strict=True))
        found |= dict.fromkeys(group, fmean(error**2 for error in errors) / len(group))
    return found


def _probe(untuned: Build, layers: Mapping[Node, Place], lowered: Choices) -> tuple[Build, dict[Place, str]]:
    """The build, and the name of each place's switch."""
    twins, switches = dict[Place, Node](), dict[Place, str]()

    def either_way(root: Root) -> Value | None:
        if (place := layers.get(root.node)) is None or root.inputs[1].data is None:
            return None
        exact, twin = apply(root.op, *root.inputs), apply(root.op, root.inputs[0], constant(root.inputs[1].data))
        if twin is exact or twin.node is None:  # the builder merges the equal ones of few weights
            return None
        twins[place], switches[place] = twin.node, f"lowers layer {len(switches)}"
        return ops.where(current_builder().input(switches[place], (), bool_), twin, exact)

    graph = rewrite(untuned.graph, [either_way])[0]
    choices = {replace(place, occurrence=graph.occurrences[twin]): lowered[place] for place, twin in twins.items()}
    return Build(graph, untuned.plan.target, choices, untuned.device, calibration=untuned.plan.calibration), switches
