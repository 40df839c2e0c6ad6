"""The real inputs that a tolerance is measured on, from any of the forms that users give them in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensmith.errors import InputError
from tensmith.runtime.artifact import TensorSpec
from tensmith.runtime.checks import check_names
from tensmith.runtime.executable import Feeds

Samples = Feeds | Iterable[Any]


def sample_feeds(samples: Samples, specs: Sequence[TensorSpec]) -> list[Feeds]:
    """One sample or several, each of them inputs by name, by position, or bare if there is just one."""
    is_single = isinstance(samples, Mapping | str) or hasattr(samples, "shape") or not isinstance(samples, Iterable)
    found = [feeds for sample in ([samples] if is_single else samples) for feeds in _unstacked(sample, specs)]
    if not found:
        raise InputError("samples is empty: give real inputs to measure the error on")
    return found


def _unstacked(sample: Any, specs: Sequence[TensorSpec]) -> list[Feeds]:
    """Arrays that all have one more axis than the model's inputs are a stack of samples."""
    if not isinstance(sample, Mapping):
        arrays = sample if isinstance(sample, tuple | list) else [sample]
        if len(arrays) != len(specs):
            raise InputError(f"a sample has {len(arrays)} inputs, but the model takes {len(specs)}")
        sample = {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
    check_names(specs, sample)
    counts = {len(x) if getattr(x := sample[spec.name], "ndim", 0) == len(spec.shape) + 1 else None for spec in specs}
    if len(counts) != 1 or (count := counts.pop()) is None:
        return [sample]
    return [{name: x[number] for name, x in sample.items()} for number in range(count)]
