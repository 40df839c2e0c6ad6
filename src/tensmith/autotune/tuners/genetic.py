"""The genetic tuner."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensmith.arguments import check_count
from tensmith.autotune.task import Task
from tensmith.autotune.tuners.base import Tuner
from tensmith.dispatch.workload import Choice
from tensmith.errors import InputError

_MOST_BIRTHS = 500  # for one batch; if none of so many is new, the population has nothing more to give


class GATuner(Tuner):
    """The population is the best `pop_size` so far. Children mix two parents' knobs, and some of those mutate."""

    def __init__(self, task: Task, seed: int = 0, pop_size: int = 12, mutation_prob: float = 0.5) -> None:
        super().__init__(task, seed)
        check_count("pop_size", pop_size)
        if not 0 <= mutation_prob < 1:
            raise InputError(f"mutation_prob must be from 0 up to but not including 1, not {mutation_prob!r}")
        self._size, self._mutation = pop_size, mutation_prob

    def candidates(self) -> Iterator[Choice]:
        yield from self.space.defaults
        population = [trial.choice for trial in self.ranking()[: self._size]] or [self.task.default]
        for _ in range(_MOST_BIRTHS):
            mother = self._fitter(population)
            father = self._fitter([x for x in population if x.implementation == mother.implementation])
            genes = {knob: (mother if self.rng.random() < 0.5 else father).config[knob] for knob in mother.config}
            child = Choice(mother.implementation, genes)
            while self.rng.random() < self._mutation:
                child = self.space.mutated(child, self.rng)
            yield child

    def _fitter(self, ranked: Sequence[Choice]) -> Choice:
        """The better of two drawn at random."""
        return ranked[int(self.rng.integers(len(ranked), size=2).min())]
