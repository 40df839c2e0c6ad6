"""All the choices that are worth measuring for one workload."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from tensmith.dispatch.workload import Choice, Knob

Knobs = Mapping[str, Sequence[Knob]]

_LARGEST_SHUFFLE = 1 << 17


class ConfigSpace:
    """Every combination of knob values of every implementation. Some may turn out not to be valid."""

    def __init__(self, implementations: Iterable[tuple[Choice, Knobs]]) -> None:
        """Takes each implementation's default, and the values of its knobs in their natural order.

        An implementation may come again, as for another size of its workload. Its knobs then gain the new values, and
        the space one more default.
        """
        self.defaults: list[Choice] = []
        self.knobs: dict[str, Knobs] = {}
        for default, knobs in implementations:
            self.defaults += [default] if default not in self.defaults else []
            known = self.knobs.get(default.implementation, knobs)
            self.knobs[default.implementation] = {
                knob: _including([value, *knobs.get(knob, ())], known.get(knob, ()))
                for knob, value in default.config.items()
            }
        self._sizes = {name: math.prod(map(len, knobs.values())) for name, knobs in self.knobs.items()}

    def __len__(self) -> int:
        return sum(self._sizes.values())

    def __getitem__(self, index: int) -> Choice:
        for name, size in self._sizes.items():
            if 0 <= index < size:
                config = {}
                for knob, values in self.knobs[name].items():
                    index, digit = divmod(index, len(values))
                    config[knob] = values[digit]
                return Choice(name, config)
            index -= size
        raise IndexError(f"the space has {len(self)} configs")

    get = __getitem__

    def __iter__(self) -> Iterator[Choice]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        lines = [f"{name} {knob}: {list(v)}" for name, knobs in self.knobs.items() for knob, v in knobs.items()]
        return "\n  ".join([f"{len(self)} configs of {', '.join(self.knobs)}", *lines])

    def shuffled(self, rng: np.random.Generator) -> Iterator[Choice]:
        """The choices in random order. A space too large ever to be measured in full is only sampled."""
        for index in rng.choice(len(self), min(len(self), _LARGEST_SHUFFLE), replace=False):
            yield self[int(index)]

    def neighbours(self, choice: Choice) -> Iterator[Choice]:
        """The choices that differ from this one in one knob."""
        for knob, values in self.knobs[choice.implementation].items():
            yield from (_changed(choice, knob, value) for value in values if value != choice.config[knob])

    def mutated(self, choice: Choice, rng: np.random.Generator) -> Choice:
        """The choice with another value for one knob, most likely the next one up or down."""
        free = [(knob, values) for knob, values in self.knobs[choice.implementation].items() if len(values) > 1]
        if not free:
            return choice
        knob, values = free[rng.integers(len(free))]
        at = values.index(choice.config[knob])
        step = min(int(rng.geometric(0.6)), len(values) - 1) * (1 if rng.random() < 0.5 else -1)
        return _changed(choice, knob, values[(at + step) % len(values)])

    def nearest(self, choice: Choice) -> Choice | None:
        """The choice here that is most like another workload's, or None if its implementation is not here."""
        default = next((x for x in self.defaults if x.implementation == choice.implementation), None)
        if default is None:
            return None
        config = dict(default.config)
        for knob, values in self.knobs[choice.implementation].items():
            wanted = choice.config.get(knob)
            if wanted is not None and wanted in values:
                config[knob] = values[values.index(wanted)]
            elif type(wanted) is int and type(config[knob]) is int:
                config[knob] = min(values, key=lambda value: abs(magnitude(value) - magnitude(wanted)))
        return Choice(choice.implementation, config)


def magnitude(value: Knob | None) -> float:
    """Tile sizes act by their ratios, so whole numbers are compared on a logarithmic scale."""
    return math.copysign(math.log2(1 + abs(value)), value) if isinstance(value, int) else 0.0


def _including(more: Sequence[Knob], values: Sequence[Knob]) -> list[Knob]:
    if set(more) <= set(values):
        return list(dict.fromkeys(values))
    return sorted(dict.fromkeys([*more, *values]), key=magnitude)


def _changed(choice: Choice, knob: str, value: Knob) -> Choice:
    return Choice(choice.implementation, {**choice.config, knob: value})
