"""Reads a model's file, and finds the files of weights beside it."""

from __future__ import annotations

import mmap
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto

from tensmith.errors import ModelError
from tensmith.frontends.onnx.parsing import parse_model
from tensmith.runtime.memory import FileMap

_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {  # by their first bytes
    b"PK\x03\x04": "a zip archive, as PyTorch's checkpoints are: compile the module itself, or export it to ONNX",
    b"\x89TSM": "a saved Tensmith model: open it with ts.load",
}


@dataclass(frozen=True)
class OnnxFile:
    """A parsed model. `path` is None if it came from memory. Its large weights are still in `contents`."""

    model: ModelProto
    path: Path | None = None
    contents: memoryview = field(default_factory=lambda: memoryview(b""))
    copies: Mapping[str, memoryview] = field(default_factory=dict)  # of the files of weights beside it

    def private(self) -> OnnxFile:
        """A copy to keep, which stays as it is if the caller goes on to change their files or their ModelProto."""
        (model := ModelProto()).CopyFrom(self.model)
        copies = {}
        for location in _locations(model) if self.path else ():
            with suppress(ModelError):  # it is raised again if the tensor is ever read
                copies[location] = _unmapped(self.beside(location))
        return OnnxFile(model, self.path, _unmapped(self.contents), copies)

    def beside(self, location: str) -> memoryview:
        """The bytes of a file of weights."""
        return self.copies[location] if location in self.copies else map_file(self._data_file(location))

    def _data_file(self, location: str) -> Path:
        """A model must not be able to read whatever it likes into its outputs, so it is kept to its own folder."""
        if self.path is None:
            raise ModelError(f"the weights are in the file {location!r}: give the model's path, so that it is found")
        folder, real_model = self.path.parent, self.path.resolve()
        real = Path(os.path.realpath(folder / location.replace("\0", "")))
        # In a Hugging Face cache, the model and its weights are both links into one folder of blobs.
        inside = real.is_relative_to(folder.resolve()) or real.parent == real_model.parent
        if not inside or Path(location).is_absolute() or ".." in Path(location).parts:
            raise ModelError(f"the weights file {location!r} is outside the model's folder: move it into {folder}")
        if not real.is_file():
            raise ModelError(f"the weights file {location!r} is missing: it belongs in {folder}, beside the model")
        return real


OnnxSource = str | os.PathLike[str] | bytes | ModelProto | OnnxFile


def read_onnx(source: OnnxSource) -> OnnxFile:
    if isinstance(source, OnnxFile):
        return source
    if isinstance(source, ModelProto):
        return OnnxFile(_checked(source, "the model"))
    if isinstance(source, bytes):
        return _parse(memoryview(source), "the model")
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"an ONNX model is a path, bytes or a ModelProto, not {type(source).__name__}")
    path = Path(source).absolute()
    return _parse(map_file(path), str(source), path)


def map_file(path: Path) -> memoryview:
    """The bytes of a file, read only as they are used."""
    try:
        with path.open("rb") as file:
            empty = os.fstat(file.fileno()).st_size == 0
            data = memoryview(b"" if empty else FileMap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself: fetch that with `git lfs pull`")
    return data


def _locations(model: ModelProto) -> set[str]:
    """The files that its tensors name, in subgraphs and functions too."""
    tensors = list(model.graph.initializer)
    nodes = [node for holder in (model.graph, *model.functions) for node in holder.node]
    for attribute in (attribute for node in nodes for attribute in node.attribute):  # `nodes` grows meanwhile
        tensors += [attribute.t, *attribute.g.initializer]
        nodes += attribute.g.node
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location" and isinstance(entry.value, str)}


def _unmapped(data: memoryview) -> memoryview:
    return np.array(data).data.toreadonly() if isinstance(data.obj, FileMap) else data


def _parse(data: memoryview, name: str, path: Path | None = None) -> OnnxFile:
    if other := _OTHER_FORMATS.get(bytes(data[:4])):
        raise ModelError(f"{name} is not an ONNX model but {other}")
    try:
        return OnnxFile(_checked(parse_model(data), name), path, data)
    except DecodeError:
        raise ModelError(f"{name} is not an ONNX model, or is truncated: download or export it again") from None


def _checked(model: ModelProto, name: str) -> ModelProto:
    if not model.graph.output or not model.opset_import:
        lacks = "opset" if model.graph.output else "outputs"
        raise ModelError(f"{name} has no {lacks}, so it is empty, truncated or not an ONNX model")
    for info in (*model.graph.input, *model.graph.output):
        if not isinstance(info.name, str):  # protobuf gives bytes for what is not UTF-8
            raise ModelError(f"{name} is damaged, since the name {info.name!r} is not text: export it again")
    return model
