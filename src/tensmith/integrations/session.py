"""ONNX Runtime's InferenceSession, so that code written for it runs after `import tensmith as ort`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith.api.build_cache import Options, cached_build
from tensmith.api.compile import check_options
from tensmith.api.load import load
from tensmith.dtypes import Array
from tensmith.errors import InputError
from tensmith.integrations.background import background
from tensmith.integrations.binding import IOBinding, OutputNames
from tensmith.integrations.description import Description, NodeArg, describe_saved
from tensmith.integrations.providers import CPU, CUDA, Providers, compute_stream, cuda_options
from tensmith.integrations.session_options import FLUSH_SUBNORMALS, RunOptions, SessionOptions, own_options
from tensmith.integrations.values import OrtValue, on_host, unwrapped
from tensmith.model import Model
from tensmith.runtime import abi
from tensmith.runtime.checks import Out
from tensmith.runtime.executable import Feeds
from tensmith.runtime.gpu import foreign
from tensmith.runtime.watch import Stop
from tensmith.target import Target, cuda_driver, get_target

if TYPE_CHECKING:
    from tensmith.frontends.onnx import OnnxSource

Names = Sequence[str] | None
Callback = Callable[[list[Any], Any, str], Any]

LOAD_OPTIONS = ("threads", "target")  # those of `compile` that also apply to a .tsm file


@dataclass
class _GpuRun:
    """It does not refer to its session, since such a cycle would keep the GPU's memory after the session is deleted."""

    run: Callable[..., list[Any]]
    reads_inputs: bool  # the model is compiled for them
    stream: int  # the caller's, or 0

    def __call__(self, inputs: Feeds, out: Out | None = None, stop: Stop | None = None) -> list[Any]:
        if self.stream:
            foreign.wait(self.stream)
        if isinstance(inputs, Mapping):
            inputs = {name: unwrapped(x) for name, x in inputs.items()}
            if self.reads_inputs:
                inputs = {name: on_host(x) for name, x in inputs.items()}
        return self.run(inputs, out, stop)


class InferenceSession:
    """Further keywords, such as `records` and `shapes`, are those of `compile`. `model` is what that gave."""

    def __init__(
        self, path_or_bytes: OnnxSource, sess_options: SessionOptions | None = None, providers: Providers | None = None,
        provider_options: Any = None, *, disabled_optimizers: Any = None, enable_fallback: Any = None, **options: Any,
    ) -> None:  # fmt: skip
        check_options(options, "InferenceSession")
        # Libraries read these private attributes of ONNX Runtime's sessions.
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        chosen = own_options(self._sess_options)
        if chosen.enable_profiling or chosen.optimized_model_filepath:
            warnings.warn("Tensmith writes no profile or optimised model: see session.model.profile()", stacklevel=2)
        if chosen.intra_op_num_threads > 0:
            options = {"threads": min(chosen.intra_op_num_threads, abi.MOST_THREADS), **options}
        self._options, self._cuda = options, cuda_options(providers, provider_options)
        # For `set_providers`. Bytes take memory, so they are kept only where there is another provider to choose.
        is_kept = isinstance(path_or_bytes, bytes) and cuda_driver.is_installed()
        self._source = path_or_bytes if is_kept else self._model_path and Path(self._model_path).absolute()
        self._open(path_or_bytes, self._cuda is not None)

    def _open(self, source: OnnxSource, for_gpu: bool) -> None:
        """A `target` among the options outranks the providers."""
        options = dict(self._options)
        if self._model_path and is_saved(self._model_path):
            self.model = _load(str(self._source), options)
            self._description, self._run = describe_saved(self.model), self.model.run
        else:
            if for_gpu and options.get("target") is None and not get_target().gpu:
                options["target"] = "cuda"
            self._compile(source, own_options(self._sess_options), options)
        self._choices, self._on_gpu = OutputNames(self.model), self.model.target.gpu is not None
        if self._on_gpu:
            self._run = _GpuRun(self._run, type(self.model) is not Model, compute_stream(self._cuda or {}))

    def _compile(self, source: OnnxSource, chosen: SessionOptions, options: dict[str, Any]) -> None:
        if chosen.entries.get(FLUSH_SUBNORMALS) == "1":
            options["target"] = Target(get_target(options.get("target")), flush_subnormals=True)

        def build(options: Options) -> tuple[Model, Any]:
            from tensmith.integrations.session_build import build_for_session  # loads the compiler

            nonlocal source
            source, model, description = build_for_session(source, chosen, options)
            return model, description.to_json()

        request = ["InferenceSession", chosen.sizes_by_name, chosen.sizes_by_denotation]
        self.model, notes, files = cached_build(source, request, options, build)
        self._description, self._run = Description.from_json(notes), self.model.run
        if self._description.defaults:
            from tensmith.integrations.session_build import with_overrides

            self._run = with_overrides(files or source, self.model, chosen, options).run

    @property
    def _providers(self) -> list[str]:
        return self.get_providers()

    @property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return self.get_provider_options()

    @property
    def _sess(self) -> InferenceSession:
        """ONNX Runtime's session wraps a native one, which libraries reach for."""
        return self

    def run(self, output_names: Names, input_feed: Feeds, run_options: RunOptions | None = None) -> list[Any]:
        stop = None if run_options is None else _stop_of(run_options)
        if not output_names or output_names == self._choices.names:
            results = self._run(input_feed, None, stop)
        else:
            positions, results = self._choices.positions(output_names), self._run(input_feed, None, stop)
            results = [results[position] for position in positions]
        if self._on_gpu:
            results = list(map(on_host, results))
        if self._description.labels:
            return list(map(self._zipped, output_names or self._choices.names, results))
        return results

    def _zipped(self, name: str, scores: Array) -> Array | list[dict[Any, float]]:
        if (labels := self._description.labels.get(name)) is None:
            return scores
        return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(scores).tolist()]

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feeds, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self, output_names: Names, input_feed: Feeds, callback: Callback, user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:  # fmt: skip
        """Queues a run. Another thread makes it, and calls back with the results, `user_data` and an error's text."""
        queue_run(self.run, output_names, input_feed, callback, user_data, run_options)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding.run(self._run, None if run_options is None else _stop_of(run_options))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._description.defaults)

    def get_modelmeta(self) -> SimpleNamespace:
        return self._description.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        on_gpu = {CUDA: {"device_id": str(cuda_driver.ORDINAL), **(self._cuda or {})}} if self._on_gpu else {}
        return {**on_gpu, CPU: {}}

    def set_providers(self, providers: Providers | None = None, provider_options: Any = None) -> None:
        """Compiles the model again if that moves it to the other device."""
        cuda = cuda_options(providers, provider_options)
        if (cuda is None) != (self._cuda is None):
            if not self._source:
                raise InputError("only a session from a path or from bytes can move to another device: open a new one")
            self._open(self._source, cuda is not None)
        self._cuda = cuda
        if isinstance(self._run, _GpuRun):
            self._run.stream = compute_stream(cuda or {})

    def disable_fallback(self) -> None:
        """A run that fails is never repeated with another provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty when there is none."""
        return ""


def is_saved(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.fsdecode(source).endswith(".tsm")


def _load(path: str, options: Mapping[str, Any]) -> Model:
    if fixed := [name for name in options if name not in LOAD_OPTIONS]:
        raise InputError(f"{path} is compiled already: give {fixed[0]}= to `compile`")
    model: object = load(path, options.get("threads"), target=options.get("target") or "host")
    if not isinstance(model, Model):
        raise InputError(f"{path} holds a model with state, which a session cannot run: open it with ts.load")
    return model


def queue_run(
    run: Callable[[Names, Feeds, Any], list[Any]], output_names: Names, input_feed: Feeds, callback: Callback,
    user_data: Any, run_options: Any,
) -> None:  # fmt: skip
    names = copy(output_names)  # the caller may refill the list and the dict while the run waits
    feeds = dict(input_feed) if isinstance(input_feed, Mapping) else input_feed

    def work() -> None:
        try:
            results, problem = run(names, feeds, run_options), ""
        except Exception as error:  # whatever it is, the caller is waiting to hear
            results, problem = [], str(error) or repr(error)
        callback(results, user_data, problem)

    background.submit(work)


def _stop_of(options: RunOptions) -> Stop:
    """They may also be ONNX Runtime's own."""
    if not hasattr(options, "terminate"):
        raise InputError(f"run_options must be a RunOptions, not {options!r}")
    return lambda: options.terminate
