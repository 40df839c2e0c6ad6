"""Spends trials on the tasks where the model's time can still be cut."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensmith.autotune.measure import Measurer
from tensmith.autotune.tuners.base import Tuner
from tensmith.dispatch.records import Trial

_HOPE = 0.06  # the gain that any task is expected to hold before it is tried
_RECENT = 18  # trials
_HEAD_START = 8  # trials that a fresh task counts as having had
_QUICKEST_TRIAL = 0.02  # seconds


@dataclass
class _Account:
    tuner: Tuner
    untuned: float  # seconds in one run of the model
    spent: float = 0.0
    measured: int = 0
    is_open: bool = True

    def seconds(self, without_last: int = 0) -> float:
        trials = list(self.tuner.trials.values())
        return self.untuned * min([1.0, *(trial.score for trial in trials[: max(0, len(trials) - without_last)])])

    def promise(self) -> float:
        """The seconds that one more trial may save.

        Hope fades with every trial, and faster if none comes near the default. A recent gain renews it.
        """
        now, trials = self.seconds(), self.tuner.trials.values()
        gained = min(self.seconds(without_last=_RECENT) - now, 2 * _HOPE * now)
        nearest = min((trial.score for trial in trials if not trial.is_default), default=1.0)
        discouraged = min(max(nearest - 1, 0), 1) * len(trials)
        kernels = len(self.tuner.task.anchors[0])  # a chain's time is that of several tasks
        return (_HOPE * now / kernels + gained) / (len(trials) + _HEAD_START) / (1 + discouraged)


class Scheduler:
    def __init__(self, tuners: Sequence[Tuner], parts: Sequence[float], untuned: float) -> None:
        """A run of the untuned model takes `untuned` seconds, of which each tuner's task takes its part."""
        self._accounts = [_Account(tuner, part) for tuner, part in zip(tuners, parts, strict=True)]
        self.untuned = untuned

    @property
    def expected(self) -> float:
        """The seconds of a run with the best trials so far."""
        return self.untuned - sum(account.untuned - account.seconds() for account in self._accounts)

    def run(self, measurer: Measurer, deadline: float) -> Iterator[list[Trial]]:
        """Batches of trials, until `time.monotonic()` nears the deadline or all spaces are used up."""
        while accounts := [account for account in self._accounts if account.is_open]:
            account = max(accounts, key=lambda x: x.promise() / self._trial_seconds(x))
            start = time.monotonic()
            if (affordable := int((deadline - start) / self._trial_seconds(account))) < 2:
                return
            trials = account.tuner.step(measurer, affordable)
            account.spent += time.monotonic() - start
            account.measured += len(trials)
            account.is_open = bool(trials)
            for other in self._accounts:
                other.tuner.load_history(trials if other is not account else ())
            yield trials

    def _trial_seconds(self, account: _Account) -> float:
        """The average over all tasks stands in until the task has a record of its own."""
        average = (sum(x.spent for x in self._accounts) + 0.2) / (sum(x.measured for x in self._accounts) + 1)
        return max((account.spent + average * _HEAD_START) / (account.measured + _HEAD_START), _QUICKEST_TRIAL)
