"""The real inputs that calibrate a model and that a tolerance is measured on, in any form that users give them in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensmith.dispatch.calibration import key_of
from tensmith.errors import InputError
from tensmith.messages import counted
from tensmith.runtime.artifact import TensorSpec
from tensmith.runtime.checks import as_inputs, check_names, check_shapes
from tensmith.runtime.executable import Feeds

Samples = Feeds | Iterable[Any]


def sample_feeds(samples: Samples, specs: Sequence[TensorSpec]) -> list[Feeds]:
    """One sample or several, each of them inputs by name, by position, or bare if there is just one."""
    is_single = isinstance(samples, Mapping | str) or hasattr(samples, "shape") or not isinstance(samples, Iterable)
    found = [feeds for sample in ([samples] if is_single else samples) for feeds in _unstacked(sample, specs)]
    if not found:
        raise InputError("samples is empty: give some real inputs")
    return [_checked(feeds, specs, f"sample {number} of {len(found)}") for number, feeds in enumerate(found, 1)]


def _checked(feeds: Feeds, specs: Sequence[TensorSpec], name: str) -> Feeds:
    try:
        arrays = as_inputs(specs, feeds)
        check_shapes(specs, [arrays[spec.name].shape for spec in specs])
    except InputError as error:
        raise InputError(f"{name} does not suit the model: {error}") from None
    return arrays


class Division(NamedTuple):
    """Each sample's part in tuning to a tolerance."""

    calibration: list[Feeds]
    search: list[Feeds]  # the others first, since the error on those that calibrated is lower than on new ones
    held_out: list[Feeds]

    @classmethod
    def of(cls, samples: Sequence[Feeds]) -> Division:
        """Half calibrate, and a quarter are held out. A sample that is given twice counts once."""
        distinct = list({tuple(map(key_of, feeds.values())): feeds for feeds in samples}.values())
        if len(distinct) < 2:
            raise InputError(
                "one sample is too few to tune to a tolerance, since the result is checked on others than it was tuned "
                "on. Give 16 or more that differ, as a list or stacked along a new first axis. A batch is one sample"
            )
        calibration = [x for number, x in enumerate(distinct) if number % 4 in (0, 3)]
        return cls(calibration if distinct[2:] else [], [*distinct[2::4], *calibration], distinct[1::4])


def _unstacked(sample: Any, specs: Sequence[TensorSpec]) -> list[Feeds]:
    """Arrays that all have one more axis than the model's inputs are a stack of samples."""
    if not isinstance(sample, Mapping):
        arrays = sample if isinstance(sample, tuple | list) else [sample]
        if len(arrays) != len(specs):
            raise InputError(f"a sample has {counted(len(arrays), 'input')}, but the model takes {len(specs)}")
        sample = {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
    check_names(specs, sample)
    counts = {len(x) if getattr(x := sample[spec.name], "ndim", 0) == len(spec.shape) + 1 else None for spec in specs}
    if len(counts) != 1 or (count := counts.pop()) is None:
        return [sample]
    return [{name: x[number] for name, x in sample.items()} for number in range(count)]
