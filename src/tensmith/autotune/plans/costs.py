"""What options cost in the model, learnt from the clocks of whole builds.

A layer's time over its untuned time is taken to be a sum of effects: of its own options, of those of the layers that it
reads from, and of pairs of them. The last two are the price of an edge: a layout to convert, or an input that lies in
another thread's cache. Equal layers with equal neighbours share their effects, so one build measures those many times.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tensmith.autotune.plans.decisions import Decision, Option
from tensmith.autotune.plans.solver import Table
from tensmith.dtypes import Array

Picks = Mapping[Decision, int]

# Beliefs about effects, each a mean and a standard deviation, as parts of a layer's time.
_CONFIG = 0.005, 0.012
_NEW_TASKS = 0.02, 0.06  # a chain's config, or another division among threads: what they do depends on the neighbours
_LAYOUT = 0.03, 0.08
_UPSTREAM = 0.002, 0.01
_PAIR = 0.0, 0.01
_CHAINED = 0.0, 0.02  # a chain's config with that of one of its groups
_MISMATCH = 0.01, 0.08  # of a writer and a reader of which just one divides its work anew
_BASELINE = 0.0, 0.005  # the untuned build's own luck
_TRUST = 0.6, 0.4  # in a trial's gain, as parts of it: the best of many timings was also a lucky one
_NOISE = 0.02  # each build's memory meets the caches in its own way, and no repeat averages that out
_CERTAIN = 1e-6


@dataclass(frozen=True)
class Term:
    """Beliefs about the effects that some decisions have on one layer."""

    decisions: tuple[Decision, ...]
    key: Hashable  # the same for equal layers
    effects: Array  # for each combination of their options, the number of its effect
    mean: Array  # of each effect
    spread: Array


def terms_of(own: Mapping[Decision, float], sources: Iterable[Sequence[Decision]]) -> Iterator[Term]:
    """The terms of one layer's time.

    `own` has its decisions, each with its task's share of that time. `sources` has the decisions of each layer that it
    reads from.
    """
    upstream = [x for decisions in sources for x in decisions if x.task.is_chain or x.place == decisions[-1].place]
    roles = {x: (i if x in own else None, x.task, x.options) for i, x in enumerate([*own, *upstream])}

    def term(decisions: tuple[Decision, ...], mean: Array | float, spread: Array | float) -> Term:
        """An effect for each combination, but none where an option is the default."""
        is_changed = np.indices([len(x.options) for x in decisions]).all(axis=0)
        beliefs = np.where(is_changed, mean, 0.0).ravel(), np.where(is_changed, spread, _CERTAIN).ravel()
        effects = np.arange(is_changed.size).reshape(is_changed.shape)
        return Term(decisions, tuple(roles[x] for x in decisions), effects, *beliefs)

    def mismatch(pair: tuple[Decision, Decision]) -> Term:
        differ = np.not_equal.outer(*([option.redivides for option in x.options] for x in pair)).astype(int)
        key = ("mismatch", *(roles[x] for x in pair))
        return Term(pair, key, differ, *np.transpose([(0.0, _CERTAIN), _MISMATCH]))

    yield term((), *_BASELINE)
    for decision, share in own.items():
        change = np.array([option.change for option in decision.options])
        mean, spread = np.transpose([_belief(decision, option) for option in decision.options])
        yield term((decision,), share * (mean + _TRUST[0] * change), share * np.hypot(spread, _TRUST[1] * change))
    for decision in upstream:
        yield term((decision,), *(_LAYOUT if decision.is_layout else _UPSTREAM))
    chains, members = ([x for x in own if x.task.is_chain == wanted] for wanted in (True, False))
    reading = [*chains, *(x for x in members[:1] if not x.is_layout)]
    yield from (term(pair, *_CHAINED) for pair in product(chains, members))
    yield from (term(pair, *_PAIR) for pair in product(reading, upstream))
    yield from map(mismatch, product(reading, (x for x in upstream if not x.is_layout)))


def _belief(decision: Decision, option: Option) -> tuple[float, float]:
    if decision.is_layout:
        return _LAYOUT
    return _NEW_TASKS if decision.task.is_chain or option.redivides else _CONFIG


class Effects:
    """A Bayesian linear regression of the times of equal layers on their terms."""

    def __init__(self, terms: Iterable[Term]) -> None:
        distinct = list({term.key: term for term in terms}.values())
        starts = np.cumsum([0, *(term.mean.size for term in distinct)])
        self._columns = {term.key: start + term.effects for term, start in zip(distinct, starts, strict=False)}
        weights = np.concatenate([term.spread for term in distinct]) ** -2
        self._precision = np.diag(weights)
        self._evidence = weights * np.concatenate([term.mean for term in distinct])

    def observe(self, terms: Sequence[Term], picks: Picks, change: float, error: float) -> None:
        """Under `picks`, the layer with these terms took 1 + `change` of its untuned time, give or take `error`."""
        columns = [self._columns[term.key][tuple(picks[x] for x in term.decisions)] for term in terms]
        row = np.bincount(columns, minlength=len(self._evidence))
        weight = 1 / (error**2 + _NOISE**2)
        self._precision += weight * np.outer(row, row)
        self._evidence += weight * change * row

    def estimate(self, rng: np.random.Generator, boldness: float) -> Array:
        """The likeliest effects, moved at random by `boldness` times their uncertainty."""
        noise = np.linalg.cholesky(self._precision) @ rng.standard_normal(len(self._evidence))
        return np.linalg.solve(self._precision, self._evidence + boldness * noise)

    def table(self, term: Term, estimate: Array) -> Table[Decision]:
        return Table(term.decisions, estimate[self._columns[term.key]])
