"""What `compile` does when the cache has no build for it. Importing this loads the compiler."""

from __future__ import annotations

from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensmith import compiler, progress
from tensmith.api.options import checked_target, records_within
from tensmith.dispatch import Records, apply_history_best, bundled_records
from tensmith.dispatch.calibration import Calibration
from tensmith.errors import InputError
from tensmith.frontends import sources
from tensmith.graph import Graph
from tensmith.graph.collecting import free_graphs, seldom_collecting
from tensmith.graph.shapes import Shapes
from tensmith.limits import explaining_limits
from tensmith.model import Model
from tensmith.target import Target
from tensmith.target.description import INT8

if TYPE_CHECKING:
    from tensmith.autotune.samples import Samples
    from tensmith.frontends.sources import Source


def build_model(
    model: Source, shapes: Shapes | None, example_inputs: Any, *, target: str | Target | None, threads: int | None,
    precision: str, samples: Samples | None, tolerance: float | None, records: Records | None, bundled: bool,
) -> Model:  # fmt: skip
    machine = checked_target(target, threads, precision)
    if samples is not None and precision != INT8:
        raise InputError(f"samples are for the precision {INT8!r}. To choose precisions by them, tune to a tolerance")
    records = records_within(records, tolerance, precision)
    calibrate = None if samples is None else _Calibrator(machine, samples)
    model, shapes = sources.with_shapes(model, shapes, example_inputs)
    with bundled_records(bundled), nullcontext() if records is None else apply_history_best(records):
        dispatch = copy_context()  # a model that is built only when it runs still gets the configs in force now

    @explaining_limits("compile the model")  # perhaps long after this call
    def build(graph: Graph) -> Model:
        with progress.showing():
            return Model(dispatch.copy().run(compiler.compile_graph, graph, machine, calibrate), threads)

    with seldom_collecting():
        if isinstance(model, Graph) or not sources.is_onnx(model):
            compiled = build(sources.load_graph(model, shapes))
        else:
            from tensmith.api.specialize import SpecializingModel, compile_onnx  # loads onnx, which is slow

            compiled = compile_onnx(model, shapes, build, machine, threads)
            if calibrate and isinstance(compiled, SpecializingModel):
                raise compiled.cause.refusing("a model that is compiled anew for its inputs cannot be calibrated")
    if type(compiled) is Model:  # any other has built nothing yet
        free_graphs(compiled.artifact.weights.size + sum(map(len, compiled.artifact.shared)))
    return compiled


@dataclass
class _Calibrator:
    """A model's later builds are for other shapes, which the samples may not suit. They reuse what the first found."""

    target: Target
    samples: Samples | None  # until they have been used
    found: Calibration | None = None

    def __call__(self, graph: Graph) -> Calibration | None:
        from tensmith.autotune.calibrating import calibrate  # loads the tuner
        from tensmith.autotune.samples import sample_feeds

        if self.samples is not None:
            progress.report("calibrating")
            self.found = calibrate(graph, self.target, sample_feeds(self.samples, graph.input_specs))
            self.samples = None
        return self.found
