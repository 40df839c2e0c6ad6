"""Times builds of a whole model against one another."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith.dtypes import Array
from tensmith.model import Model
from tensmith.runtime.executable import Feeds

_TURN = 0.01  # seconds that one build runs before the next has its turn
_MOST_RUNS = 200


class TimedModel(Model):
    """A build of a whole model, which can be sent to a device and timed there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return TimedModel, (self.artifact, self.threads)

    def load(self) -> None:
        _ = self._executable

    def turn(self, feeds: Feeds) -> Array:
        """Seconds in each kernel, once a run or more have brought this build's weights back into the caches."""
        runs = runs_in_turn(*self._executable.time(feeds))
        times: Array = np.median(self._executable.kernel_times(feeds, 1, runs)[runs // 3 :], axis=0)
        return times


def runs_in_turn(once: float) -> int:
    return min(int(_TURN / max(once, 1e-9)) + 1, _MOST_RUNS)


def take_turns(models: Sequence[TimedModel], feeds: Sequence[Feeds], seconds: float, rounds: int) -> list[Array]:
    """Each model's seconds by round, size and kernel, over at least so many seconds and rounds."""
    deadline, done = time.monotonic() + seconds, 0
    times: list[list[list[Array]]] = [[] for _ in models]
    while done < rounds or time.monotonic() < deadline:
        for number in np.roll(range(len(models)), -done):
            times[number].append([models[number].turn(x) for x in feeds])
        done += 1
    return list(map(np.array, times))
