"""The tuner for few trials: a Gaussian process picks among the neighbours of the best, and learns across tasks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensmith.autotune.tuners.base import Tuner
from tensmith.autotune.tuners.features import log_time, similarity
from tensmith.dispatch.records import Setting, Trial
from tensmith.dispatch.space import magnitude
from tensmith.dispatch.workload import Choice
from tensmith.dtypes import Array

# Beliefs about the logarithm of a config's time over the default's.
_MEAN = 0.3
_SPREAD = 0.2
_NOISE = 0.02
_SHARED = 0.75  # the part of the spread that tasks of the same shapes have in common
_UNMOVED = 0.6  # the correlation that is left when one knob takes a quite different value
_OPTIMISM = 1.0  # standard deviations

_MOST_TRIALS = 300  # that the model is fitted to
_LEADERS = 3
_JUMPS = 150  # candidates that are several knobs away from a leader


class BayesianTuner(Tuner):
    def candidates(self) -> Iterator[Choice]:
        yield from self.space.defaults
        known = self._evidence()
        pool = self._pool(known)
        if not pool:
            return
        settings = [*(trial.setting for trial in known), *[self.task.setting] * len(pool)]
        prior, n = _covariance(settings, [*(trial.choice for trial in known), *pool]), len(known)
        weights = np.linalg.solve(prior[:n, :n] + _NOISE**2 * np.eye(n), prior[:n, n:])
        mean = _MEAN + np.array([log_time(trial) - _MEAN for trial in known]) @ weights
        covariance = prior[n:, n:] - prior[n:, :n] @ weights
        for _ in pool:
            pick = int(np.argmin(mean - _OPTIMISM * np.sqrt(covariance.diagonal().clip(0))))
            mean[pick] = np.inf
            if self.is_new(pool[pick]):
                yield pool[pick]
                # What measuring this one will tell need not be asked again within the batch.
                column = covariance[pick]
                covariance = covariance - np.outer(column, column) / (column[pick] + _NOISE**2)

    def _evidence(self) -> list[Trial]:
        """This task's best trials, then those of the most similar tasks."""
        own = sorted(self.trials.values(), key=log_time) or [Trial(self.task.setting, self.task.default, True, (), 1)]
        likeness = {x: similarity(x, self.task.setting) for x in {trial.setting for trial in self.related}}
        related = (x for x in self.related if x.choice.implementation in self.space.knobs and likeness[x.setting])
        return [*own, *sorted(related, key=lambda trial: -likeness[trial.setting])][:_MOST_TRIALS]

    def _pool(self, known: Sequence[Trial]) -> list[Choice]:
        """The choices to pick among: those near a leader, and those like the best of similar tasks.

        The best of each implementation and microkernel stays a leader, since a rival may only need one knob moved.
        """
        ranking = [trial.choice for trial in self.ranking()] or [self.task.default]
        leaders = [*ranking[:_LEADERS], *{x.label: x for x in reversed(ranking)}.values()]
        pool = [neighbour for leader in dict.fromkeys(leaders) for neighbour in self.space.neighbours(leader)]
        pool += filter(None, (self.space.nearest(trial.choice) for trial in known if trial.score < 1))
        for number in range(_JUMPS):
            choice = leaders[number % len(leaders)]
            for _ in range(2 + number % 2):
                choice = self.space.mutated(choice, self.rng)
            pool.append(choice)
        return [choice for choice in dict.fromkeys(pool) if choice not in self.trials]


def _covariance(settings: Sequence[Setting], choices: Sequence[Choice]) -> Array:
    """The prior covariance of the log times of these choices, each in its setting."""
    distinct = list(dict.fromkeys(settings))
    task = _numbered(settings)
    alike = np.array([[similarity(a, b) for b in distinct] for a in distinct])[np.ix_(task, task)]
    configs = _same([choice.label for choice in choices]).astype(float)
    for knob in {knob for choice in choices for knob in choice.config}:
        values = [choice.config.get(knob) for choice in choices]
        sizes = np.array([magnitude(value) for value in values])
        ordered = np.array([type(value) is int for value in values])
        closeness = np.where(ordered & ordered[:, None], np.exp(-np.abs(sizes - sizes[:, None])), _same(values))
        configs *= _UNMOVED + (1 - _UNMOVED) * closeness
    same_task = task == task[:, None]
    # Each task's times are relative to its own default, so each has an offset of its own.
    covariance: Array = _SPREAD**2 * (configs * (_SHARED * alike + (1 - _SHARED) * same_task) + 0.25 * same_task)
    return covariance


def _numbered(values: Sequence[object]) -> Array:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def _same(values: Sequence[object]) -> Array:
    numbers = _numbered(values)
    same: Array = numbers == numbers[:, None]
    return same
