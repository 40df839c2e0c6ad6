"""Puts the best trials together into whole Plans, and learns from each Plan that is timed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensmith.autotune.blocks import Layer, find_blocks
from tensmith.autotune.builds import Choices
from tensmith.autotune.plans.costs import Effects, Picks, terms_of
from tensmith.autotune.plans.decisions import Decision, config_options, layout_options
from tensmith.autotune.plans.solver import Table, cheapest
from tensmith.autotune.task import Task
from tensmith.dispatch.queries import Place
from tensmith.dispatch.records import Trial
from tensmith.dispatch.workload import Choice
from tensmith.dtypes import Array
from tensmith.graph import Node
from tensmith.target.description import FP32

Allowed = Collection[tuple[Place, str]]  # places, each with a precision that it may have besides fp32

_BOLDNESS = 0.7
_LEAST_GAIN = 0.007  # of a layer's time, to be worth leaving a default for
_LEAST_UNSEEN_GAIN = 0.03  # for an option that no build has had


class GraphTuner:
    """Proposes choices for the whole model, and learns from what each layer took under them."""

    def __init__(
        self,
        layers: Sequence[Layer],
        shares: Mapping[Node, float],
        trials: Mapping[Task, Collection[Trial]],
        earlier: Choices,
        source: str,
    ) -> None:
        """`shares` are the anchors' parts of the untuned time. `source` names the choices that it makes."""
        self.layers, self._source, self._rng = layers, source, np.random.default_rng(0)
        self.allowed: Allowed | None = None  # None allows whatever the target does
        self._weights = {layer: sum(shares[anchor] for anchor in layer.anchors) + 1e-9 for layer in layers}
        writers = {layer.result: layer for layer in layers}
        sources = {layer: [writers[x] for x in layer.reads if x in writers] for layer in layers}
        self._decisions = dict(_decisions(sources, trials, earlier))
        self._terms = {
            layer: list(terms_of(self._own(layer, shares), (self._decisions[x] for x in sources[layer])))
            for layer in layers
        }
        self._effects = {
            block.tasks: Effects(term for layer in block.layers for term in self._terms[layer])
            for block in find_blocks(layers)
        }
        self._seen: set[tuple[Decision, int]] = set()

    def _own(self, layer: Layer, shares: Mapping[Node, float]) -> dict[Decision, float]:
        timed = {
            site.query.place: sum(shares[anchor] for anchor in site.anchors(task.default))
            for task, site in zip(layer.tasks, layer.sites, strict=True)
        }
        return {x: (timed[x.place] + 1e-9) / self._weights[layer] for x in self._decisions[layer]}

    def best(self) -> Choices:
        """The fastest choices as far as it knows. A gain that may be noise is not taken."""
        return self._choices(cheapest([*self._costs(0), *self._hurdles(_LEAST_UNSEEN_GAIN if self._seen else 0)]))

    def explore(self) -> Choices:
        """The fastest choices under one random draw of the costs, so an option is tried as often as it may be best."""
        return self._choices(cheapest([*self._costs(_BOLDNESS), *self._hurdles(0)]))

    def learn(self, choices: Choices, ratios: Array, errors: Array) -> None:
        """Takes each layer's time under `choices` over its untuned time, and the standard errors of those."""
        picks = {x: x.pick_in(choices.get(x.place)) for own in self._decisions.values() for x in own}
        self._seen.update(picks.items())
        for layer, ratio, error in zip(self.layers, ratios, errors, strict=True):
            self._effects[layer.tasks].observe(self._terms[layer], picks, ratio - 1, error)

    def savings(self, precision: str) -> dict[Place, float]:
        """The part of the untuned time that each place would save if it were allowed this precision too."""
        own: dict[Decision, Array | float] = {}
        for table in self._costs(0):
            if len(table.variables) == 1:
                own[table.variables[0]] = own.get(table.variables[0], 0.0) + table.values
        found = {}
        for decision, costs in own.items():
            if any(lowered := [option.precision == precision for option in decision.options]):
                now = np.where(self._is_allowed(decision), costs, np.inf).min()
                found[decision.place] = float(now - np.where(lowered, costs, np.inf).min())
        return found

    def precisions(self, choices: Choices) -> dict[Place, str]:
        """Those of the choices that are lower than fp32."""
        decisions = (x for own in self._decisions.values() for x in own)
        taken = ((x.place, x.options[x.pick_in(choices.get(x.place))].precision) for x in decisions)
        return {place: precision for place, precision in taken if precision != FP32}

    def keep_fastest_precisions(self, candidates: Iterable[Choices]) -> None:
        """Allows only those of one candidate. All the layers' clocks tell the fastest better than one build's does."""
        lowered, self.allowed = list(map(self.precisions, candidates)), ()
        savings = {precision: self.savings(precision) for precision in {x for each in lowered for x in each.values()}}
        self.allowed = max(lowered, key=lambda each: sum(savings[x][place] for place, x in each.items())).items()

    def _costs(self, boldness: float) -> Iterator[Table[Decision]]:
        estimates = {tasks: effects.estimate(self._rng, boldness) for tasks, effects in self._effects.items()}
        for layer, terms in self._terms.items():
            estimate = estimates[layer.tasks] * self._weights[layer]
            yield from (self._effects[layer.tasks].table(term, estimate) for term in terms)

    def _hurdles(self, unseen: float) -> Iterator[Table[Decision]]:
        """Costs that an option must outweigh to replace a default. `unseen` is added for one that no build has had."""
        for layer, decisions in self._decisions.items():
            for decision in decisions:
                picks = range(1, len(decision.options))
                gains = np.array([0, *(_LEAST_GAIN + unseen * ((decision, x) not in self._seen) for x in picks)])
                yield Table((decision,), np.where(self._is_allowed(decision), gains * self._weights[layer], np.inf))

    def _is_allowed(self, decision: Decision) -> list[bool]:
        precisions = (option.precision for option in decision.options)
        return [self.allowed is None or x == FP32 or (decision.place, x) in self.allowed for x in precisions]

    def _choices(self, picks: Picks) -> Choices:
        choices: dict[Place, Choice] = {}
        for decision in (x for own in self._decisions.values() for x in own if picks[x]):
            value = decision.options[picks[decision]].value
            if isinstance(value, str):
                value = replace(choices.get(decision.place, decision.task.default), layout=value)
            choices[decision.place] = replace(value, source=self._source)
        return choices


def _decisions(
    sources: Mapping[Layer, Sequence[Layer]], trials: Mapping[Task, Collection[Trial]], earlier: Choices
) -> Iterator[tuple[Layer, list[Decision]]]:
    """Each layer's decisions that have more than one option: its configs in order, and then its layout."""
    readers: dict[Layer, list[Layer]] = {layer: [] for layer in sources}
    for layer, writers in sources.items():
        for writer in writers:
            readers[writer].append(layer)

    def before(task: Task) -> list[Choice]:
        return [earlier[site.query.place] for site in task.sites if site.query.place in earlier]

    tasks = dict.fromkeys(task for layer in sources for task in layer.tasks)
    configs = {task: config_options(task, trials.get(task, ()), before(task)) for task in tasks}
    for layer in sources:
        places = [site.query.place for site in layer.sites]
        decisions = [Decision(place, task, configs[task]) for place, task in zip(places, layer.tasks, strict=True)]
        layouts = layout_options(layer, readers[layer], [choice.layout for choice in before(layer.tasks[-1])])
        decisions.append(Decision(places[-1], layer.tasks[-1], layouts))
        yield layer, [decision for decision in decisions if len(decision.options) > 1]
