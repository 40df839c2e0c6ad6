"""Finds each layer's precision, so that the model is as fast as its tolerance allows.

A build for each precision tells what that saves in each layer and what it costs in all. The layers' sensitivities
divide that cost among them. Squares of errors about add up, so the steps to a lower precision can be put in order of
error for time saved. A few more builds find how far along that order the real error is within the tolerance.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from tensmith.autotune.accuracy import Errors
from tensmith.autotune.builds import Choices
from tensmith.autotune.plans.tuner import Allowed, GraphTuner
from tensmith.autotune.task import USUAL_ERRORS
from tensmith.dispatch.queries import Place

_WORTH_A_PRECISION, _WORTH_A_BUILD = 0.02, 0.004  # savings, as parts of the untuned time
_MARGIN = 0.93  # of the tolerance, which leaves room for inputs that are a little worse than the samples
_AIM = 0.97  # of what is searched for, since a prediction is only about right
_LARGEST_ERROR = 1e3  # stands for an infinite one
_OTHER_TOLERANCES = (1 / 2, 1 / 5, 2, 1 / 12, 5)  # times the user's, for which builds are shown too
_SIMILAR = 1.4  # errors


class _Step(NamedTuple):
    place: Place
    precision: str
    saving: float  # more than the place's last step did
    variance: float  # that it adds


@dataclass
class PrecisionSearch:
    tuner: GraphTuner
    tolerance: float
    attempt: Callable[[Choices], Errors]  # builds and times them
    measure: Callable[[Choices], Mapping[Place, float]]  # the sensitivities to them
    has_time: Callable[[], bool]

    def run(self, precisions: Sequence[str]) -> None:
        """Makes the attempts. However little time there is, it makes one, in the precision likeliest to do."""
        uniform = dict(self._uniform_builds(precisions))
        if not uniform or not self.has_time():
            return
        self.tuner.allowed = ()
        savings = {precision: self.tuner.savings(precision) for precision in uniform}
        fastest = max(uniform, key=lambda precision: sum(max(x, 0) for x in savings[precision].values()))
        choices, errors = uniform[fastest]
        steps = _steps(savings, _variances(uniform, self.measure(choices)))
        path = _Path(steps, self._errors_with, errors.error / errors.l2 if 0 < errors.l2 < math.inf else 1)
        path.search(_MARGIN * self.tolerance, self.has_time)
        for tolerance in (self.tolerance * factor for factor in _OTHER_TOLERANCES):
            if self.has_time():
                path.visit(tolerance, [errors.error for _, errors in uniform.values()])

    def _uniform_builds(self, precisions: Sequence[str]) -> Iterator[tuple[str, tuple[Choices, Errors]]]:
        """Each has one precision wherever that is expected to gain."""
        is_first, tolerance = True, max(self.tolerance, min(USUAL_ERRORS.values()))
        for precision in sorted(precisions, key=lambda x: abs(math.log(2 * USUAL_ERRORS[x] / tolerance))):
            self.tuner.allowed = ()
            gains = {place: saving for place, saving in self.tuner.savings(precision).items() if saving > 0}
            if sum(gains.values()) >= _WORTH_A_PRECISION and (is_first or self.has_time()):
                self.tuner.allowed, is_first = {(place, precision) for place in gains}, False
                choices = self.tuner.best()
                yield precision, ({x: choices[x] for x in self.tuner.precisions(choices)}, self.attempt(choices))

    def _errors_with(self, allowed: Allowed) -> Errors:
        self.tuner.allowed = allowed
        return self.attempt(self.tuner.best())


def _variances(
    uniform: Mapping[str, tuple[Choices, Errors]], sensitivities: Mapping[Place, float]
) -> dict[str, dict[Place, float]]:
    """By precision and place. A layer that was not measured is taken to be as sensitive as the others."""
    measured = {place: min(x, _LARGEST_ERROR**2) for place, x in sensitivities.items()}
    usual, found = fmean(measured.values() or [0]) or 1, {}
    for precision, (choices, errors) in uniform.items():
        shares = {place: measured.get(place, usual) for place in choices}
        each = min(errors.l2, _LARGEST_ERROR) ** 2 / (sum(shares.values()) or 1)
        found[precision] = {place: share * each for place, share in shares.items()}
    return found


def _steps(savings: Mapping[str, Mapping[Place, float]], variances: Mapping[str, Mapping[Place, float]]) -> list[_Step]:
    """The best bargain first. A place skips a precision that is a worse one than going straight to the next."""
    steps = []
    for place in dict.fromkeys(place for own in variances.values() for place in own):
        options = [_Step(place, x, savings[x][place], own[place]) for x, own in variances.items() if place in own]
        while options := [option for option in options if option.saving > 0]:
            steps.append(best := min(options, key=_price))
            options = [x._replace(saving=x.saving - best.saving, variance=x.variance - best.variance) for x in options]
    return sorted(steps, key=_price)


def _price(step: _Step) -> float:
    return step.variance / step.saving


class _Path:
    """The builds that take the first so many steps."""

    def __init__(self, steps: Sequence[_Step], errors_with: Callable[[Allowed], Errors], scale: float) -> None:
        """`scale` turns a predicted L2 error into one by the user's metric."""
        self._steps, self._errors_with, self._scale = steps, errors_with, scale
        self._savings = [0.0, *accumulate(step.saving for step in steps)]
        self._predicted = [math.sqrt(x) for x in (0, *accumulate(max(step.variance, 0) for step in steps))]
        self._errors = {0: 0.0}

    def search(self, tolerance: float, has_time: Callable[[], bool]) -> None:
        """For the longest one within the tolerance. It bisects where the predictions say what is known to be false."""
        passed, failed = 0, len(self._savings)
        while (nearest := bisect_left(self._savings, self._savings[passed] + _WORTH_A_BUILD)) < failed and has_time():
            guess = max(self._length_for(tolerance), nearest)
            length = guess if guess < failed else (nearest + failed) // 2
            passed, failed = (length, failed) if self._error(length) <= tolerance else (passed, length)

    def visit(self, tolerance: float, others: Sequence[float]) -> None:
        """Tries the one that is predicted to meet the tolerance, unless some build's error is much the same."""
        error = self._predicted[length := self._length_for(tolerance)] * self._scale
        if not any(x / _SIMILAR <= error <= x * _SIMILAR for x in (*others, *self._errors.values())):
            self._error(length)

    def _length_for(self, tolerance: float) -> int:
        return bisect_right(self._predicted, _AIM * tolerance, key=lambda error: error * self._scale) - 1

    def _error(self, length: int) -> float:
        """Each measurement corrects the predictions."""
        if length not in self._errors:
            self._errors[length] = self._errors_with({step[:2] for step in self._steps[:length]}).error
        if math.isfinite(error := self._errors[length]) and self._predicted[length]:
            self._scale = error / self._predicted[length]
        return error
