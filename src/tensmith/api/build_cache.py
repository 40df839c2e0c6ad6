"""Spares a model that was opened before the whole compiler, which is then not even imported.

Only an ONNX file's build is cached. It holds the weights, which must not reach the disk if the model came from memory.
"""

from __future__ import annotations

import json
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensmith import extensions, progress
from tensmith.api.hints import LooserBuilds
from tensmith.api.options import checked_target
from tensmith.cache.keys import UnkeyableError, build_key, compiler_key, locations_key
from tensmith.cache.store import BuildStore, Store
from tensmith.errors import ModelError
from tensmith.frontends.external_data import weights_path
from tensmith.frontends.model_files import ModelFiles
from tensmith.limits import explaining_limits
from tensmith.messages import logger
from tensmith.model import Model
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.files import File
from tensmith.runtime.reading import FileVersion
from tensmith.target.description import FP32

if TYPE_CHECKING:
    from tensmith.frontends.sources import Source
    from tensmith.graph.shapes import Shapes

Options = Mapping[str, Any]  # keywords of `compile`
Build = Callable[[Options], tuple[Model, Any]]  # gives a model, and as JSON whatever else its caller needs on a hit

_NOT_ONNX = (".tsm", ".pt2")


class Built(NamedTuple):
    model: Model
    notes: Any
    files: ModelFiles | None = None  # those that it was built from, if it came from the cache


@explaining_limits("compile the model")
def cached_build(source: Source, request: object, options: Options, build: Build) -> Built:
    """What `build(options)` gives. `request` is plain data that says all else that decides that, besides `source`."""
    target = checked_target(options.get("target"), options.get("threads"), options.get("precision", FP32))
    store, options, key = BuildStore(), {**options, "target": target}, None
    with progress.showing(source):
        with suppress(UnkeyableError, ModelError):  # the compiler says best what is wrong with a file
            if store.limit and _is_onnx_file(source) and not extensions.any_in_use():
                options["records"] = _read_logs(options.get("records"))
                key, files = _key_of(source, request, options, store.limit)
        if key is None:
            return Built(*build(options))
        if entry := store.get(key):
            return _opened(*entry, files, options)
        may_be_silent = options["records"] is not None and _has_warned_of_misses()
        with _noting_warnings() as warnings:
            model, notes = build(options)
        has_hints = model._looser is not None
        with suppress(UnkeyableError, ModelError):
            # The files or the package's source may have changed since the key was made.
            if type(model) is Model and not may_be_silent and key == _key_of(source, request, options, store.limit)[0]:
                progress.report("storing the build")
                store.put(key, model.artifact, {"caller": notes, "warnings": warnings, "has_hints": has_hints})
                if has_hints:
                    _loosen_through_cache(model, files, options)
        return Built(model, notes)


def _is_onnx_file(source: Source) -> bool:
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, ModelFiles)
    return os.path.isfile(source) and not os.fsdecode(source).endswith(_NOT_ONNX)  # noqa: PTH113 (Path may raise)


def _key_of(source: Any, request: object, options: Options, most_bytes: int) -> tuple[str, ModelFiles]:
    compiler = compiler_key()
    files = source if isinstance(source, ModelFiles) else _files_at(Path(os.fsdecode(source)), compiler, most_bytes)
    whole_request = [request, _spelled(options), logger.isEnabledFor(logging.WARNING)]
    return build_key(compiler, files.digest, whole_request, options["target"]), files


def _opened(artifact: Artifact, notes: Mapping[str, Any], files: ModelFiles, options: Options) -> Built:
    model = Model(artifact, options.get("threads"))
    for level, message in notes["warnings"]:
        logger.log(level, "%s", message)
    if notes["has_hints"]:
        _loosen_through_cache(model, files, options)
    return Built(model, notes["caller"], files)


def _loosen_through_cache(model: Model, files: ModelFiles, options: Options) -> None:
    """The builds for inputs that disagree with the model's hints are cached too."""
    from tensmith.api.compile import compile  # which imports this module

    kept, context = files.kept(), copy_context()
    options = {name: x for name, x in options.items() if name not in ("shapes", "example_inputs")}

    def build(shapes: Shapes) -> Model:
        return context.copy().run(compile, kept, shapes, **options)

    model._looser = LooserBuilds(model.inputs, build).model_for


def _files_at(path: Path, compiler: bytes, most_bytes: int) -> ModelFiles:
    """Their contents are hashed, since a file's times can be set, and copies and checkouts lose them."""
    if len(file := FileVersion(path.absolute())) > most_bytes:  # its build would not fit either
        raise UnkeyableError
    digest = file.digest()
    weights = {x: FileVersion(weights_path(file.path, x)) for x in _locations(file, locations_key(compiler, digest))}
    if sum(map(len, weights.values())) > most_bytes:
        raise UnkeyableError
    return ModelFiles(file.path, file, weights, b"".join([digest, *(x.digest() for x in weights.values())]))


def _locations(file: FileVersion, key: str) -> list[str]:
    store = Store.named("traces")
    if (entry := store.get(key)) is None:
        from tensmith.frontends.onnx.files import locations_in, read_onnx

        entry = json.dumps(sorted(locations_in(read_onnx(file.path).model))).encode()
        file.check()
        store.put(key, entry)
    return list(json.loads(entry))


def _spelled(options: Options) -> dict[str, object]:
    """Threads matter only through the target, and examples only by their shapes. Samples are not hashed."""
    if options.get("samples") is not None:
        raise UnkeyableError
    spelled = {name: x for name, x in sorted(options.items()) if name not in ("target", "threads")}
    if options["records"] is not None:
        spelled["records"] = options["records"].lines
    try:
        if isinstance(examples := options.get("example_inputs"), Mapping):
            spelled["example_inputs"] = {name: np.shape(x) for name, x in examples.items()}
        elif examples is not None:
            spelled["example_inputs"] = list(map(np.shape, examples if isinstance(examples, Sequence) else [examples]))
    except ValueError:
        raise UnkeyableError from None
    return spelled


class _Logs(list[Any]):
    """The records of some logs. They are read once, so that the key and the build have the same ones."""

    def __init__(self, paths: Sequence[File]) -> None:
        from tensmith.dispatch import log

        logs = [(Path(path).name, log.load(path)) for path in paths]  # a profile says which log a config came from
        super().__init__(record for _, records in logs for record in records)
        self.lines = [(name, list(map(log.as_line, records))) for name, records in logs]


def _read_logs(records: Any) -> _Logs | None:
    if records is None or isinstance(records, _Logs):
        return records
    paths = records if isinstance(records, tuple | list) else [records]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UnkeyableError
    return _Logs(paths)


def _has_warned_of_misses() -> bool:
    """A process warns once of each workload that its records miss, but an entry has to hold all of its warnings."""
    from tensmith.dispatch.context import has_warned_of_misses

    return has_warned_of_misses()


@contextmanager
def _noting_warnings() -> Iterator[list[tuple[int, str]]]:
    """Those that this thread logs. It takes a filter, since a handler would stand in for the one that prints them."""
    warnings, thread = list[tuple[int, str]](), threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and threading.get_ident() == thread:
            warnings.append((record.levelno, record.getMessage()))
        return True

    logger.filters.insert(0, note)  # before any of the program's that would drop the record
    try:
        yield warnings
    finally:
        logger.removeFilter(note)
