"""The tuner that anneals over the space under a ranking model of boosted trees."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from importlib import import_module
from itertools import groupby

import numpy as np

from tensmith.autotune.task import Task
from tensmith.autotune.tuners.base import Tuner
from tensmith.autotune.tuners.features import extents, log_time
from tensmith.dispatch.records import Setting, Trial
from tensmith.dispatch.space import magnitude
from tensmith.dispatch.workload import Choice, Knob
from tensmith.dtypes import Array
from tensmith.errors import InputError

_FEWEST_TRIALS = 6  # to fit a model to
_WALKERS, _STEPS = 48, 24
_DOUBT = 1.0  # of the scores' spread, for each knob that differs from the best trial's: trees do not extrapolate
_REPETITION = 1.0  # likewise, for each such change that an earlier choice of the batch tests already
_TRIALS_FOR_A_LEVEL, _DEEPEST = 40, 4  # a few trials show what each knob does, but not how knobs go together
_TREES = 40
_SETTINGS = {"objective": "rank:pairwise", "eta": 0.15, "min_child_weight": 0, "nthread": 1}


class XGBTuner(Tuner):
    """It learns from this task's trials, and from those of similar workloads that `load_history` was given."""

    def __init__(self, task: Task, seed: int = 0, loss_type: str = "rank", feature_type: str = "knob") -> None:
        if (loss_type, feature_type) != ("rank", "knob"):
            raise InputError("XGBTuner ranks configs by their knobs: loss_type must be 'rank' and feature_type 'knob'")
        _require_xgboost()
        super().__init__(task, seed)

    def candidates(self) -> Iterator[Choice]:
        yield from self.space.defaults
        leaders = [trial.choice for trial in self.ranking()[: _WALKERS // 4]] or [self.task.default]
        shape = len(extents(self.task.setting))
        known = [*self.trials.values(), *(trial for trial in self.related if len(extents(trial.setting)) == shape)]
        if len(known) >= _FEWEST_TRIALS:
            yield from self._varied(self._anneal(self._fit(known), leaders))
        yield from (self.space.mutated(leaders[0], self.rng) for _ in range(_WALKERS))

    def _changes(self, choices: Iterable[Choice]) -> list[Set[tuple[str, Knob]]]:
        """For each choice, the knobs and values in which it differs from its implementation's best trial."""
        ranking = [*(trial.choice for trial in self.ranking()), *self.space.defaults]
        best = {choice.implementation: choice for choice in reversed(ranking)}
        return [choice.config.items() - best[choice.implementation].config.items() for choice in choices]

    def _varied(self, scores: dict[Choice, float]) -> Iterator[Choice]:
        """The new choices, best first, but so that a batch does not stake all on one idea."""
        changes = dict(zip(scores, self._changes(scores), strict=True))
        while scores:
            del scores[choice := max(scores, key=scores.__getitem__)]
            if self.is_new(choice):
                yield choice
                scores = {x: score - _REPETITION * len(changes[x] & changes[choice]) for x, score in scores.items()}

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

    def _fit(self, known: Sequence[Trial]) -> Callable[[Sequence[Choice]], Array]:
        """A score for choices, in which higher is better and the trials' have a spread of 1."""
        import xgboost  # an extra

        order = {setting: number for number, setting in enumerate(dict.fromkeys(trial.setting for trial in known))}
        trials = sorted(known, key=lambda trial: order[trial.setting])
        groups = groupby(trials, lambda trial: trial.setting)
        features = np.vstack([self._features(setting, [x.choice for x in group]) for setting, group in groups])
        speeds, numbers = [np.exp(-log_time(x)) for x in trials], [order[x.setting] for x in trials]
        data = xgboost.DMatrix(features, speeds, qid=numbers, nthread=1)
        levels = 1 + len(known) // _TRIALS_FOR_A_LEVEL
        model = xgboost.train(_SETTINGS | {"max_depth": min(levels, _DEEPEST)}, data, _TREES)
        spread = float(model.predict(data).std()) or 1.0

        def score(choices: Sequence[Choice]) -> Array:
            changed = np.array(list(map(len, self._changes(choices))))
            predicted = model.inplace_predict(self._features(self.task.setting, choices))
            return np.asarray(predicted / spread - _DOUBT / levels * changed)

        return score

    def _anneal(self, score: Callable[[Sequence[Choice]], Array], starts: Sequence[Choice]) -> dict[Choice, float]:
        """The score of every choice that a walker looked at."""
        walkers = [starts[number % len(starts)] for number in range(_WALKERS)]
        scores, seen = score(walkers), dict[Choice, float]()
        for temperature in np.linspace(1, 0.05, _STEPS):
            moves = [self.space.mutated(walker, self.rng) for walker in walkers]
            offers = score(moves)
            seen |= zip(moves, offers.tolist(), strict=True)
            taken = offers - scores > -temperature * self.rng.exponential(size=_WALKERS)
            walkers = [move if take else walker for walker, move, take in zip(walkers, moves, taken, strict=True)]
            scores = np.where(taken, offers, scores)
        return seen


def _require_xgboost() -> None:
    """Any build will do. Without this, a search would fail only after its first trials."""
    try:
        import_module("xgboost")
    except ImportError as error:
        raise InputError(
            f"XGBTuner needs XGBoost ({error}): pip install 'tensmith[xgboost-cpu]', or 'tensmith[xgboost]' for its "
            "build with GPU support. BayesianTuner needs neither."
        ) from error
