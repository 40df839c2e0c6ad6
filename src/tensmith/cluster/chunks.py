"""Objects in chunks that are named by their contents, so that a worker is sent only those that it lacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pickle import PickleBuffer, loads
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from tensmith.errors import ClusterError
from tensmith.runtime.abi import ALIGNMENT
from tensmith.runtime.memory import allocate_weights

Manifest = tuple[tuple[bytes, ...], ...]  # the chunks of a pickle, and then those of each of its large arrays

_LARGE = 1 << 14  # bytes of an array that travels on its own
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_MARK_BITS = 11  # one line in 2,048 starts a chunk, which makes them about 128 KiB


class Parcel:
    """An object, pickled and cut into `chunks` by name. `manifest` says how they go together again."""

    def __init__(self, content: object) -> None:
        arrays: list[memoryview] = []

        def stays_inside(buffer: PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _LARGE:
                arrays.append(buffer.raw())
            return not is_large

        pickled = memoryview(cloudpickle.dumps(content, protocol=5, buffer_callback=stays_inside))
        parts = [[(xxhash.xxh3_128_digest(chunk), chunk) for chunk in _chunks(part)] for part in (pickled, *arrays)]
        self.manifest: Manifest = tuple(tuple(name for name, _ in part) for part in parts)
        self.chunks = dict(pair for part in parts for pair in part)


def _chunks(data: memoryview) -> Iterator[memoryview]:
    """The contents decide where to cut, so a layer's weights give the same chunks wherever a build places them."""
    first_words = np.frombuffer(data[: len(data) // 8 * 8], np.uint64)[:: ALIGNMENT // 8]
    marks = np.flatnonzero((first_words * _MIXER) >> np.uint64(64 - _MARK_BITS) == 1) * ALIGNMENT
    cuts = marks[np.diff(marks, prepend=0) >= _LARGE]  # repeated data could mark every line
    return (data[start:end] for start, end in pairwise([0, *cuts.tolist(), len(data)]))


@dataclass(frozen=True)
class Sealed:
    """A parcel's chunks in order. Unpickling this gives the parcel's content, so only the child process opens it."""

    parts: Sequence[Sequence[bytes]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unseal, (self.parts,)


def _unseal(parts: Sequence[Sequence[bytes]]) -> Any:
    pickled, *arrays = parts
    buffers = [allocate_weights(sum(map(len, chunks))) for chunks in arrays]  # where code can use them in place
    for buffer, chunks in zip(buffers, arrays, strict=True):
        np.concatenate([np.frombuffer(chunk, np.uint8) for chunk in chunks], out=buffer)
    try:
        return loads(b"".join(pickled), buffers=buffers)
    except ImportError as error:
        advice = "Install it there, or define the code that it holds in your script, from where it travels."
        raise ClusterError(f"it lacks a module ({error}). {advice}") from None


def apply(shared: Any, call: tuple[Callable[[Any, Any], Any], Any]) -> Any:
    function, argument = call
    return function(shared, argument)
