"""The tuner that anneals over the space under a ranking model of boosted trees."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from tensmith.autotune.tuners.base import Tuner
from tensmith.autotune.tuners.features import extents, log_time
from tensmith.dispatch.records import Setting, Trial
from tensmith.dispatch.space import magnitude
from tensmith.dispatch.workload import Choice
from tensmith.dtypes import Array

_FEWEST_TRIALS = 6  # to fit a model to
_WALKERS, _STEPS = 48, 24
_DOUBT = 0.15  # of the scores' spread, for each knob that differs from the best trial's: trees do not extrapolate
_EXPLORE_EVERY = 4
_TREES = 40
_SETTINGS = {"objective": "rank:pairwise", "max_depth": 4, "eta": 0.3, "min_child_weight": 0, "nthread": 1}


class XGBTuner(Tuner):
    """It learns from this task's trials, and from those of similar workloads that `load_history` was given."""

    def candidates(self) -> Iterator[Choice]:
        yield from self.space.defaults
        leaders = [trial.choice for trial in self.ranking()[: _WALKERS // 4]] or [self.task.default]
        shape = len(extents(self.task.setting))
        known = [*self.trials.values(), *(trial for trial in self.related if len(extents(trial.setting)) == shape)]
        ranked = self._anneal(self._fit(known, leaders[0]), leaders) if len(known) >= _FEWEST_TRIALS else []
        for number, choice in enumerate(filter(self.is_new, ranked), 1):
            yield choice
            if number % _EXPLORE_EVERY == 0:  # the model knows nothing of values that were never tried
                yield self._near(leaders[0])
        yield from (self._near(leaders[0]) for _ in range(_WALKERS))

    def _near(self, choice: Choice) -> Choice:
        return self.space.mutated(self.space.mutated(choice, self.rng), self.rng)

    def _features(self, setting: Setting, choices: Sequence[Choice]) -> Array:
        """A column for every knob of every implementation, empty where it does not apply, and one for every size."""
        columns = [(name, knob, values) for name, knobs in self.space.knobs.items() for knob, values in knobs.items()]
        rows = np.full((len(choices), len(columns)), np.nan)
        for row, choice in zip(rows, choices, strict=True):
            for column, (name, knob, values) in enumerate(columns):
                if name == choice.implementation and (value := choice.config.get(knob)) is not None:
                    row[column] = (
                        values.index(value) if isinstance(value, str) and value in values else magnitude(value)
                    )
        kinds = [[choice.implementation == name for name in self.space.knobs] for choice in choices]
        return np.hstack([rows, kinds, np.tile(extents(setting), (len(choices), 1))])

    def _fit(self, known: Sequence[Trial], leader: Choice) -> Callable[[Sequence[Choice]], Array]:
        """A score for choices, in which higher is better and the trials' have a spread of 1."""
        import xgboost  # slow to load

        order = {setting: number for number, setting in enumerate(dict.fromkeys(trial.setting for trial in known))}
        trials = sorted(known, key=lambda trial: order[trial.setting])
        groups = groupby(trials, lambda trial: trial.setting)
        features = np.vstack([self._features(setting, [x.choice for x in group]) for setting, group in groups])
        speeds, numbers = [np.exp(-log_time(x)) for x in trials], [order[x.setting] for x in trials]
        data = xgboost.DMatrix(features, speeds, qid=numbers, nthread=1)
        model = xgboost.train(_SETTINGS | {"seed": int(self.rng.integers(1 << 31))}, data, _TREES)
        spread = float(model.predict(data).std()) or 1.0

        def score(choices: Sequence[Choice]) -> Array:
            changed = np.array([len(x.config.items() - leader.config.items()) for x in choices])
            predicted = model.inplace_predict(self._features(self.task.setting, choices))
            return np.asarray(predicted / spread - _DOUBT * changed)

        return score

    def _anneal(self, score: Callable[[Sequence[Choice]], Array], starts: Sequence[Choice]) -> list[Choice]:
        """Every choice that a walker looked at, best first."""
        walkers = [starts[number % len(starts)] for number in range(_WALKERS)]
        scores, seen = score(walkers), dict[Choice, float]()
        for temperature in np.linspace(0.5, 0.02, _STEPS):
            moves = [self.space.mutated(walker, self.rng) for walker in walkers]
            offers = score(moves)
            seen |= zip(moves, offers.tolist(), strict=True)
            taken = offers - scores > -temperature * self.rng.exponential(size=_WALKERS)
            walkers = [move if take else walker for walker, move, take in zip(walkers, moves, taken, strict=True)]
            scores = np.where(taken, offers, scores)
        return sorted(seen, key=lambda choice: -seen[choice])
