"""Models whose structure depends on an input, as when axes are fed at run time: one build for each case that is met."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tensmith.api.hints import LooserBuilds, has_hints
from tensmith.bench.reports import Profile
from tensmith.dtypes import Array
from tensmith.errors import HintError, InputError, OpenInputError
from tensmith.frontends.onnx import OnnxFile, OnnxSource, import_onnx, read_onnx
from tensmith.frontends.onnx.inputs import declared_spec, fed_inputs
from tensmith.graph import Graph
from tensmith.graph.shapes import Shapes
from tensmith.limits import explaining_limits
from tensmith.model import Model
from tensmith.runtime import checks
from tensmith.runtime.artifact import ANY_RANK, Artifact
from tensmith.runtime.executable import Feeds, check_threads
from tensmith.runtime.watch import Stop
from tensmith.target import Target

_MOST_BUILDS = 16
_Case = tuple[tuple[str, Hashable], ...]  # inputs by name, with what matters of each


def compile_onnx(
    source: OnnxSource, shapes: Shapes | None, build: Callable[[Graph], Model], target: Target, threads: int | None
) -> Model:
    """What `build` makes of the model, or a SpecializingModel if that has to wait for the inputs."""
    file = read_onnx(source)
    try:
        graph = import_onnx(file, shapes, disposable=True)
    except OpenInputError as error:
        cause = error.with_traceback(None)  # its frames hold the weights that were read so far
        kept: OnnxFile | None = (file := file.private())
        model: Model = SpecializingModel(file, shapes or {}, cause, build, target, threads)
    else:
        kept = file.kept() if has_hints(graph.input_specs) else None
        del file  # it holds a second copy of the smaller weights
        model = build(graph)
    if kept is not None:
        rebuild = partial(compile_onnx, kept, build=build, target=target, threads=threads)
        model._looser = LooserBuilds(model.inputs, rebuild).model_for
    return model


class SpecializingModel(Model):
    """Compiles when it is run, for the values or shapes that decide its structure. It keeps the latest builds."""

    def __init__(
        self,
        file: OnnxFile,
        shapes: Shapes,
        cause: OpenInputError,
        build: Callable[[Graph], Model],
        target: Target,
        threads: int | None,
    ) -> None:
        """`file` is a private one."""
        self._file = file
        self._shapes, self._build, self.cause = dict(shapes), build, cause
        self._by_value, self._by_shape = cause.values, cause.shapes
        self._cases: dict[Hashable, Model] = {}
        self._latest: tuple[_Case, _Case, Model] | None = None
        self._locks: dict[int, threading.Lock] = {}  # by process: a forked child may inherit one that is held
        self.target, self.threads, self._builds = target, check_threads(threads), ()
        self.inputs = tuple(declared_spec(info, shapes) for info in fed_inputs(file.model.graph))
        self.outputs = tuple(declared_spec(info, {}) for info in file.model.graph.output)
        self._names = [spec.name for spec in self.inputs]

    @property
    def artifact(self) -> Artifact:  # type: ignore[override]
        raise self.cause.refusing("this model is compiled anew for its inputs, so it has no one build")

    def run(self, inputs: Feeds, out: checks.Out | None = None, stop: Stop | None = None) -> list[Array]:
        if (model := self._latest_for(inputs)) is not None:
            try:
                return model.run({name: inputs[name] for name in model._names}, out, stop)
            except (InputError, KeyError):  # the full checks say what is wrong
                pass
        try:
            model, feeds = self._build_for(inputs)
        except HintError as error:
            return self._run_looser(error, inputs, out, stop)
        return model.run(feeds, out, stop)

    def profile(
        self, inputs: Feeds | None = None, *, sizes: Mapping[str, int] | None = None, **options: Any
    ) -> Profile:
        model, feeds = self._build_for(self.timing_inputs(inputs, sizes))
        return model.profile(feeds, **options)

    def _latest_for(self, inputs: Feeds) -> Model | None:
        """The last call's build, if the inputs that decide it are the same. It spares a small model the checks."""
        if self._latest is None or type(inputs) is not dict or len(inputs) != len(self._names):
            return None
        values, shapes, model = self._latest
        for name, value in values:
            if type(x := inputs.get(name)) is not np.ndarray or (x.dtype, x.shape, x.tobytes()) != value:
                return None
        for name, shape in shapes:
            if type(x := inputs.get(name)) is not np.ndarray or x.shape != shape:
                return None
        return model

    def _build_for(self, inputs: Feeds) -> tuple[Model, dict[str, Array]]:
        """The build that fits these inputs, and those of them that it still takes."""
        arrays = checks.as_inputs(self.inputs, inputs)
        ranked = [spec for spec in self.inputs if spec.shape != ANY_RANK]
        checks.check_shapes(ranked, [arrays[spec.name].shape for spec in ranked])
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            model = self._cases.pop(self._key(arrays), None) or self._build(self._import(arrays))
            self._cases[key := self._key(arrays)] = model
            self._latest = *key, model
            if len(self._cases) > _MOST_BUILDS:
                del self._cases[next(iter(self._cases))]
        return model, {spec.name: arrays[spec.name] for spec in model.inputs}

    def _key(self, arrays: Mapping[str, Array]) -> tuple[_Case, _Case]:
        values = tuple((name, ((x := arrays[name]).dtype, x.shape, x.tobytes())) for name in sorted(self._by_value))
        return values, tuple((name, arrays[name].shape) for name in sorted(self._by_shape))

    @explaining_limits("read the model")
    def _import(self, arrays: Mapping[str, Array]) -> Graph:
        """Fixing some inputs may bring to light that more decide the structure."""
        while True:
            shapes = {**self._shapes, **{name: arrays[name].shape for name in self._by_shape}}
            try:
                return import_onnx(self._file, shapes, {name: arrays[name] for name in self._by_value})
            except OpenInputError as error:
                if error.values <= self._by_value and error.shapes <= self._by_shape:
                    raise
                self._by_value, self._by_shape = self._by_value | error.values, self._by_shape | error.shapes
