"""Parses a model, but leaves its large weights where they are.

Protobuf would copy them as it parses, and again as each is read. So this walks the three outer levels of the wire
format, and hands protobuf everything else.
"""

import os
from collections.abc import Iterator
from typing import BinaryIO

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

OWN_FILE = "in the model's own file"  # a key of a tensor's `external_data`
_LARGE = 1 << 16  # bytes
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


def parse_model(stream: BinaryIO) -> ModelProto:
    """A large initializer comes back as external data, at an offset into the stream."""
    model, whole = ModelProto(), slice(0, stream.seek(0, os.SEEK_END))
    for graph in _merge_all_but(model, ModelProto.GRAPH_FIELD_NUMBER, stream, whole):
        for stored in _merge_all_but(model.graph, GraphProto.INITIALIZER_FIELD_NUMBER, stream, graph):
            tensor = model.graph.initializer.add()
            raw = list(_merge_all_but(tensor, TensorProto.RAW_DATA_FIELD_NUMBER, stream, stored))
            if raw and tensor.data_location != TensorProto.EXTERNAL:
                place = {OWN_FILE: "", "offset": raw[-1].start, "length": raw[-1].stop - raw[-1].start}
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
    return model


def _merge_all_but(message: Message, number: int, stream: BinaryIO, span: slice) -> Iterator[slice]:
    """Parses `span` into `message`, in order, but for large fields of this number. It yields where those lie."""
    parsed = position = span.start
    while position < span.stop:
        start, (tag, position) = position, _varint(stream, position)
        size = 0
        if tag & 7 == _VARINT:
            _, position = _varint(stream, position)
        elif tag & 7 == _SIZED:
            size, position = _varint(stream, position)
        elif tag & 7 in (_FIXED_64, _FIXED_32):
            size = 8 if tag & 7 == _FIXED_64 else 4
        else:
            raise DecodeError("a field has an unknown wire type")
        if (position := position + size) > span.stop:
            raise DecodeError("a field is longer than its message")
        if tag >> 3 == number and size >= _LARGE:
            message.MergeFromString(_read(stream, parsed, start))
            parsed = position
            yield slice(position - size, position)
    message.MergeFromString(_read(stream, parsed, position))


def _varint(stream: BinaryIO, start: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = 0
    for count, byte in enumerate(_read(stream, start, start + 10)):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError("a number does not end")


def _read(stream: BinaryIO, start: int, stop: int) -> bytes:
    stream.seek(start)
    return stream.read(stop - start)
