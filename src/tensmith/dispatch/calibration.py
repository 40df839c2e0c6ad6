"""Weights as they were quantized with the help of samples, and the file beside a log that keeps them."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from tensmith.dtypes import Array
from tensmith.errors import RecordError
from tensmith.messages import logger
from tensmith.runtime.files import replacing


class Quantized(NamedTuple):
    """A layer's `x @ weights` is close to `(x * factors) @ (codes * scales)`."""

    codes: Array  # int8 [taps, depth, columns]
    scales: Array  # [taps, blocks of the depth, columns]
    factors: Array  # [depth]; none is above 1


Layers = Mapping[str, Quantized]  # by the `key_of` their float weights and their precision, with a hyphen between


@dataclass(frozen=True)
class Calibration:
    """It is known by the digest of its layers. Those are in memory, or else are read from `folder` when needed."""

    digest: str
    held: Layers | None = field(default=None, compare=False, repr=False)
    folder: Path = field(default=Path(), compare=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-f]{16}", self.digest):  # it becomes part of a path
            raise ValueError(f"{self.digest!r:.40} is not the digest of a calibration")

    @classmethod
    def of(cls, layers: Layers) -> Calibration:
        return cls(_digest(layers), layers)

    @property
    def file_name(self) -> str:
        return f"calibration-{self.digest}.npz"

    def for_weights(self, weights: Array, precision: str) -> Quantized | None:
        return self._layers.get(f"{key_of(weights)}-{precision}")

    def only(self, precisions: Collection[str]) -> Calibration | None:
        kept = {key: layer for key, layer in self._layers.items() if key.partition("-")[2] in precisions}
        return Calibration.of(kept) if kept else None

    @cached_property
    def _layers(self) -> Layers:
        return _read(self.folder / self.file_name, self.digest) if self.held is None else self.held

    def store_in(self, folder: Path) -> None:
        """One that is in memory replaces the file there, which may be damaged. A lost one holds up no record."""
        if self.held is None and (folder / self.file_name).exists():
            return
        try:
            arrays = {f"{key}.{name}": x for key, layer in self._layers.items() for name, x in layer._asdict().items()}
        except RecordError as error:
            logger.warning("%s", error)
            return
        with replacing(folder / self.file_name, RecordError) as file:
            np.savez(file, allow_pickle=False, **arrays)


def key_of(weights: Array) -> str:
    """Equal weights have the same key however they lie in memory."""
    digest = xxhash.xxh3_64(repr(weights.shape).encode())
    digest.update(weights.ravel().view(np.uint8).data)
    return digest.hexdigest()


def _digest(layers: Layers) -> str:
    return xxhash.xxh3_64_hexdigest(repr([(key, *map(key_of, layers[key])) for key in sorted(layers)]).encode())


def _read(path: Path, digest: str) -> Layers:
    problem = f"cannot read {path}, which holds the quantized weights of a verdict"
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            keys = {name.partition(".")[0] for name in arrays}
            layers = {key: Quantized(*(arrays[f"{key}.{name}"] for name in Quantized._fields)) for key in keys}
    except OSError as error:
        raise RecordError(f"{problem}: {error.strerror}. Keep it in its log's folder, or tune again") from None
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
        layers = {}
    if _digest(layers) != digest:
        raise RecordError(f"{problem}: it is damaged. Tune again")
    return layers
