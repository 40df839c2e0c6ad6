"""Checks the outputs of a whole build against those of the untuned fp32 one."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tensmith import ops
from tensmith.autotune.builds import Build
from tensmith.autotune.metrics import L2, Metric, relative_error
from tensmith.autotune.samples import Division
from tensmith.dispatch.records import Accuracy
from tensmith.dtypes import Array
from tensmith.errors import InputError
from tensmith.graph import Op, Value, apply
from tensmith.graph.rewrite import Root, rewrite
from tensmith.ops.quantization import saturated
from tensmith.ops.weight_only import PackedMatmul
from tensmith.passes.match import is_call
from tensmith.runtime.executable import Feeds

_ROUNDING = 1e-3  # of the largest output: other orders of summation add up over the layers
_LEEWAY = 1.5  # over the error of the defaults, where a build has products in fewer bits or quantises
_NUDGE = 1 / 16  # of the distance between quantized values
_LARGEST_ERROR = 1e30  # JSON has no infinity
_CHECKING_SHARE, _FEWEST_SAMPLES = 0.015, 16  # of the budget, to run fp32 on the samples of each kind


def _rounding(x: Array) -> float:
    return max(_ROUNDING, 4 * float(np.spacing(x.dtype.type(1))))


def _quantizes(op: Op) -> bool:
    return op.rounds if isinstance(op, PackedMatmul) else is_call(op, saturated)


def _quantize_otherwise(root: Root) -> Value | None:
    if not _quantizes(root.op):
        return None
    if isinstance(root.op, PackedMatmul):
        return apply(replace(root.op, rounds=False), *root.inputs)
    return apply(root.op, ops.add(root.inputs[0], _NUDGE), root.inputs[1])


def _reference(untuned: Build) -> Build:
    """The build whose distance from the untuned one shows what the model's own roundings cost.

    Another order of summation moves a few quantised values by a whole step, and each later layer then moves more.
    """
    graph, target = untuned.graph, untuned.plan.target
    if any(_quantizes(node.op) for node in graph.walk()):
        graph = rewrite(graph, [_quantize_otherwise])[0]
    elif not target.precisions:
        return untuned
    return Build(graph, replace(target, precisions=()), {}, untuned.device)


class SameOutputs:
    """The check for tuning without a tolerance, which may not cost accuracy.

    It compares only float outputs that are the same on every run, since an index may follow from a near tie.
    """

    seconds = 0.0  # one run, which is nothing beside a build

    def __init__(self, untuned: Build, feeds: Feeds) -> None:
        self._feeds, self._expected = feeds, _reference(untuned).run(feeds)
        outputs = zip(untuned.artifact.outputs, self._expected, untuned.run(feeds), untuned.run(feeds), strict=True)
        self._limits = {
            number: max(_rounding(first), _LEEWAY * relative_error(first, right))
            for number, (spec, right, first, second) in enumerate(outputs)
            if spec.dtype.is_float and first.tobytes() == second.tobytes()
        }

    def accepts(self, build: Build) -> bool:
        pairs = enumerate(zip(build.run(self._feeds), self._expected, strict=True))
        comparable = ((i, x, y) for i, (x, y) in pairs if i in self._limits and x.shape == y.shape)
        return all(relative_error(x, y) <= self._limits[i] for i, x, y in comparable)


class Errors(NamedTuple):
    """Of one build."""

    error: float  # by the user's metric, on the samples that steer the search
    l2: float  # on the same
    held_out_error: float  # which is only reported


class WithinTolerance:
    """The check for tuning to a tolerance. It leaves out samples if running a build on them all would take too long."""

    def __init__(self, untuned: Build, samples: Division, tolerance: float, metric: Metric, budget: float) -> None:
        self.tolerance, self._metric, begun = float(tolerance), metric, time.monotonic()
        self._search, self._held_out = (_with_outputs(untuned, x, budget) for x in (samples.search, samples.held_out))
        self.seconds = time.monotonic() - begun  # to check a build
        self._errors = WeakKeyDictionary[Build, Errors]({untuned: Errors(0, 0, 0)})
        again = untuned.run(self.samples[0]), self._search[0][1]
        if L2.of_outputs(*again):
            raise InputError("the model's outputs differ from run to run, so it cannot be tuned to a tolerance")
        if (error := metric.of_outputs(*again)) > tolerance:
            raise InputError(f"the metric {metric.name} must be a distance, but it gives {error:g} for equal outputs")

    @property
    def samples(self) -> list[Feeds]:
        """Those that steer the search."""
        return [feeds for feeds, _ in self._search]

    def accepts(self, build: Build) -> bool:
        return self.errors(build).error <= self.tolerance

    def errors(self, build: Build) -> Errors:
        if build not in self._errors:
            error, l2 = _errors(build, self._search, (self._metric, L2))
            (held_out,) = _errors(build, self._held_out, [self._metric])
            self._errors[build] = Errors(error, l2, min(held_out, _LARGEST_ERROR))
        return self._errors[build]

    def accuracy(self, build: Build) -> Accuracy:
        errors = self.errors(build)
        return Accuracy(self.tolerance, errors.error, errors.held_out_error, self._metric.name, len(self._held_out))


_Cases = Sequence[tuple[Feeds, list[Array]]]


def _with_outputs(untuned: Build, samples: Sequence[Feeds], budget: float) -> _Cases:
    deadline, cases = time.monotonic() + budget * _CHECKING_SHARE, list[tuple[Feeds, list[Array]]]()
    for feeds in samples:
        if len(cases) < _FEWEST_SAMPLES or time.monotonic() < deadline:
            cases.append((feeds, untuned.run(feeds)))
    return cases


def _errors(build: Build, cases: _Cases, metrics: Sequence[Metric]) -> list[float]:
    outputs = ((build.run(feeds), expected) for feeds, expected in cases)
    by_sample = [[metric.of_outputs(*pair) for metric in metrics] for pair in outputs]
    return [metric.over_samples(each) for metric, each in zip(metrics, zip(*by_sample, strict=True), strict=True)]
