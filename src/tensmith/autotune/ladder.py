"""Checks a tuned build on a ladder of sizes, and confines each layer's choice to the range where it wins."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from tensmith import sym
from tensmith.autotune.builds import Build, Choices, alternate
from tensmith.autotune.rungs import WELL_ABOVE, NamedSizes, Rung, resized, rungs
from tensmith.bench.rounds import runs_in_slice
from tensmith.dispatch.queries import Place
from tensmith.dispatch.records import Machine
from tensmith.dispatch.workload import DEFAULT, Choice
from tensmith.dtypes import Array
from tensmith.errors import InputError, ResourceError, RunError
from tensmith.graph import Node
from tensmith.kernels.base import likely_size
from tensmith.plan.planner import likely_sizes
from tensmith.plan.sites import Site, SymbolValues
from tensmith.runtime.executable import Feeds
from tensmith.runtime.samples import dynamic_sizes, typical_sizes
from tensmith.sym import Symbol
from tensmith.target.description import MIXED

_FEWEST_ROUNDS = 3
_RUNG_SECONDS = 0.15  # of timing, if the fewest rounds take less and the budget allows
_FIRST_CLIMB = 0.65  # of the time. The rest is for checking the confined build
_LONGEST_EXTRA_RUN = 0.1  # seconds, on a rung that is higher than it has to be
_TIE = 0.015  # builds whose times differ by less may be equal
_CLEAR_LOSS = 0.08  # of one layer's time
_WORTH_A_COPY = 0.05  # of a layer's time, to keep its weights in two packings

Parts = Mapping[tuple[Place, ...], Sequence[Sequence[Node]]]  # each layer's places, and the anchors that take its time


@dataclass(eq=False)
class Stop:
    """A size on the ladder, and the places whose choices have not won there."""

    sizes: SymbolValues
    feeds: Feeds  # none if there was no time for it
    factor: float = 1
    seconds: float = 0  # of an untuned run
    change: float = 0  # by what part of that the other build is slower
    losers: set[Place] = field(default_factory=set)


class Ladder:
    def __init__(self, untuned: Build, parts: Parts, feeds: Sequence[Feeds], seconds: Sequence[float]) -> None:
        """`feeds` are those that the model is tuned for, and `seconds` its untuned time on each."""
        self._untuned, self._parts, artifact = untuned, parts, untuned.artifact
        self._sizes = [dynamic_sizes(artifact.inputs, x) for x in feeds]
        tuned = zip(self._sizes, feeds, seconds, strict=True)
        self._tuned = [Stop(likely_sizes(untuned.graph, sizes), x, seconds=once) for sizes, x, once in tuned]
        free = [{name: n for name, n in x.items() if n and name not in artifact.usual_sizes} for x in self._sizes]
        self._rungs = rungs(free) if any(free) else []

    @property
    def seconds(self) -> float:
        """The timing that it takes to get well above the tuned sizes. 0 for a model without dynamic dimensions."""
        needed = (x for x in self._rungs if x.factor < 2 * WELL_ABOVE)
        return sum(max(_cost(self._tuned[x.tuned].seconds * x.factor), _RUNG_SECONDS) for x in needed) / _FIRST_CLIMB

    def confine(
        self, build: Build, times: Mapping[Build, Array], seconds: float, rebuild: Callable[[Choices], Build | None]
    ) -> Build | None:
        """The build itself if it wins at every size, or else one that leaves the other sizes to the defaults.

        `times` are from its comparison at the tuned sizes. `rebuild` gives None for choices that are not accurate.
        """
        stops, sites = list(self._climb(build, seconds * _FIRST_CLIMB)), build.sites
        changes = dict(self._changes(build, times)[1])

        def confined(choices: Choices) -> Choices:
            found = {at: self._confined(sites[at], x, stops, gain=-changes.get(at, 0)) for at, x in choices.items()}
            return {place: choice for place, choice in found.items() if not choice.is_fallback}

        choices = confined(known := build.used_choices)
        lenient = build if choices == build.choices else rebuild(choices)
        if lenient is None or lenient is self._untuned:
            return lenient
        # A layer may lose through its neighbor's choice, or through a layout, which holds at all sizes.
        lost = self._still_lost(lenient, [x for x in stops if x.losers], seconds * (1 - _FIRST_CLIMB))
        for stop in lost:
            stop.losers.update(known)
        strict = confined(dict(_with_usual_layouts(known, sites))) if lost else choices
        return lenient if strict == choices else rebuild(strict)

    def beside(self, choices: Choices, earlier: Choices) -> Choices:
        """The choices, and in their own ranges, those of an `earlier` verdict that was tuned for other sizes."""
        ranged = {place: choice for place, choice in earlier.items() if choice.ranges}
        sites, found = self._untuned.sites, dict(choices)
        for place, choice in ranged.items():
            if all(choice.at(likely_size(sites[place].size, x.sizes)).is_fallback for x in self._tuned):
                found[place] = overlaid(choices[place], choice) if place in choices else choice
        return found

    def worst_change(self, build: Build, seconds: float) -> float:
        """By what part of the untuned time the build is slower, on the rung where it does worst."""
        return max((stop.change for stop in self._climb(build, seconds)), default=0)

    def _climb(self, build: Build, seconds: float) -> Iterator[Stop]:
        """Times the rungs from the lowest up, as far as the time allows."""
        deadline, seen = time.monotonic() + seconds, list(self._sizes)
        last, each = list(self._tuned), min(_RUNG_SECONDS, seconds / max(len(self._rungs), 1) / 2)
        for rung in self._rungs:
            below = last[rung.tuned]
            once = below.seconds * rung.factor / below.factor
            if below.factor >= WELL_ABOVE and once > _LONGEST_EXTRA_RUN:
                continue
            if _has_time(rung.factor, once, deadline):
                if stop := self._stop(rung, seen):
                    stop.change, changes = self._time(build, stop, each)
                    # Among the tuned sizes a loss costs the choice altogether, so there it has to be a clear one.
                    if stop.change >= (limit := _TIE if rung.factor == 1 else 0):
                        stop.losers.update([place for place, change in changes if change >= limit] or build.choices)
                    # The gains that make up for a layer's loss here may be gone before the next rung.
                    stop.losers.update(place for place, change in changes if rung.factor > 1 and change >= _CLEAR_LOSS)
                    last[rung.tuned] = stop if stop.factor > 1 else below
                    yield stop
            elif rung.factor < 1 and (sizes := self._completed(rung, rung.candidates[0])) not in seen:
                yield Stop(likely_sizes(self._untuned.graph, sizes), {}, rung.factor, once, losers=set(build.choices))

    def _stop(self, rung: Rung, seen: list[dict[str, int]]) -> Stop | None:
        """At the first of the rung's sizes that the model runs, unless that has been timed."""
        for candidate in rung.candidates:
            if rung.is_covered(sizes := self._completed(rung, candidate), seen):
                return None
            with suppress(InputError, RunError, ResourceError, MemoryError):
                self._untuned.run(feeds := resized(self._tuned[rung.tuned].feeds, self._untuned.artifact.inputs, sizes))
                seen.append(sizes)
                factor = math.prod(size / self._sizes[rung.tuned][name] for name, size in candidate.items())
                return Stop(likely_sizes(self._untuned.graph, sizes), feeds, factor)
        return None

    def _completed(self, rung: Rung, sizes: NamedSizes) -> dict[str, int]:
        """With the dimensions that are empty, and those that follow from others."""
        artifact, empty = self._untuned.artifact, {name: 0 for name, n in self._sizes[rung.tuned].items() if not n}
        return typical_sizes(artifact.inputs, {**sizes, **empty}, artifact.usual_sizes)

    def _time(self, build: Build, stop: Stop, seconds: float) -> tuple[float, list[tuple[Place, float]]]:
        times = alternate([self._untuned, build], [stop.feeds], seconds, _FEWEST_ROUNDS)
        stop.seconds = float(np.median(times[self._untuned].sum(axis=2)))
        return self._changes(build, times)

    def _changes(self, build: Build, times: Mapping[Build, Array]) -> tuple[float, list[tuple[Place, float]]]:
        """By what part of its untuned time the build is slower, and the layer of each of its choices."""
        pair = (build, self._untuned)
        whole = _change(*(times[x].sum(axis=2) for x in pair))
        layers = _change(*(x.seconds_in(list(self._parts.values()), times[x]) for x in pair))
        by_place = ((place, change) for places, change in zip(self._parts, layers, strict=True) for place in places)
        return float(whole), [(place, change) for place, change in by_place if place in build.choices]

    def _still_lost(self, build: Build, stops: Sequence[Stop], seconds: float) -> list[Stop]:
        """Those where it is slower than the untuned build, and those that there is no time to check."""
        deadline, each = time.monotonic() + seconds, min(_RUNG_SECONDS, seconds / max(len(stops), 1) / 2)

        def holds(stop: Stop) -> bool:
            can_time = bool(stop.feeds) and _has_time(stop.factor, stop.seconds, deadline)
            return can_time and self._time(build, stop, each)[0] < _TIE

        return [stop for stop in stops if not holds(stop)]

    def _confined(self, site: Site, choice: Choice, stops: Sequence[Stop], gain: float) -> Choice:
        """The choice with DEFAULT in the ranges where it has not been seen to win. `gain` is at the tuned sizes."""
        if isinstance(site.size, int):
            return choice
        symbols = frozenset[Symbol]().union(*(anchor.symbols for anchor in site.anchors(choice)))
        # Where the layer's own dimensions are the tuned ones, a loss is noise.
        new = (x for x in stops if all(_differ(x, tuned, symbols) for tuned in self._tuned))
        lost = [stop for stop in new if site.query.place in stop.losers]
        if not sym.free(site.size) <= self._tuned[0].sizes.keys():  # the data decides its size, so no range is known
            return DEFAULT if lost else choice
        tuned, timed, losses = ({likely_size(site.size, x.sizes) for x in some} for some in (self._tuned, stops, lost))
        # What a lower precision gains grows with the size, and outweighs what other sizes may cost a config.
        is_mixed = Machine.of(site.query.target).precision == MIXED
        confined = within(choice, winning_ranges(tuned, timed, losses, 1 if is_mixed else WELL_ABOVE))
        is_wasteful = confined != choice and gain < _WORTH_A_COPY and site.needs_own_weights(choice)
        return DEFAULT if is_wasteful else confined


def _differ(stop: Stop, other: Stop, symbols: Collection[Symbol]) -> bool:
    """The data decides the symbols that they lack, so those may differ too."""
    return any(x not in stop.sizes or stop.sizes[x] != other.sizes[x] for x in symbols)


def winning_ranges(
    tuned: Collection[int], timed: Collection[int], lost: Collection[int], well_above: int = WELL_ABOVE
) -> dict[int, bool]:
    """Whether a choice applies, from each of these sizes to the next.

    It does from a tuned size to the last that was timed before a loss, on both sides.
    """
    sizes, found = sorted({*tuned, *timed}), {0: False}
    for is_lost, group in groupby(sizes, key=lambda size: size in lost):
        run = list(group)
        if not is_lost and not set(run).isdisjoint(tuned):
            found[0 if run[0] == sizes[0] else run[0]] = True
            if run[-1] < max(sizes[-1], well_above * max(tuned)):
                found[run[-1] + 1] = False
    return found


def within(choice: Choice, applies: Mapping[int, bool]) -> Choice:
    """The choice where it `applies`, each from that size to the next, and DEFAULT elsewhere."""
    own, by_size = replace(choice, layout=""), {}
    for size in {*applies, *choice.edges}:
        by_size[size] = own.at(size) if applies[max(first for first in applies if first <= size)] else DEFAULT
    return DEFAULT if all(x.is_fallback for x in by_size.values()) else choice.with_ranges(by_size)


def overlaid(choice: Choice, other: Choice) -> Choice:
    """The choice, which gives way wherever the other is not DEFAULT. It keeps its layout."""
    below, above = (replace(x, layout="") for x in (choice, other))
    sizes = {0, *choice.edges, *other.edges}
    return choice.with_ranges({n: below.at(n) if above.at(n).is_fallback else above.at(n) for n in sizes})


def _with_usual_layouts(choices: Choices, sites: Mapping[Place, Site]) -> Iterator[tuple[Place, Choice]]:
    """The choices without their layouts, and without those whose kernels bring a layout of their own."""
    for place, choice in choices.items():
        site, plain = sites[place], replace(choice, layout="")
        default = site.spaces()[0][0]
        own, usual = (site.steps(x)[-1].groups[-1].layout for x in (plain, default))
        if own == usual and plain != default:
            yield place, plain


def _change(times: Array, untuned: Array) -> Array:
    """The median over the rounds, and the mean over the sizes, which are the first two axes."""
    change: Array = np.median((times + 1e-12) / (untuned + 1e-12), axis=0).mean(axis=0) - 1
    return change


def _has_time(factor: float, once: float, deadline: float) -> bool:
    """The smallest sizes are where tuning does the most harm, and they take little time, so they are always timed."""
    return (factor < 1 and _cost(once) <= 2 * _RUNG_SECONDS) or time.monotonic() + _cost(once) <= deadline


def _cost(once: float) -> float:
    """The least seconds that timing two builds takes, if a run takes so many."""
    return once + 2 * _FEWEST_ROUNDS * once * (1 + runs_in_slice(once))
