"""Rewrites from graph to graph that help on every target."""

from tensmith.graph import Graph
from tensmith.graph.rewrite import rewrite
from tensmith.passes import algebra, attention, borders, joins, reductions, siblings, views

_RULES = (*algebra.RULES, *attention.RULES, *views.RULES, *reductions.RULES, *borders.RULES, *joins.RULES)
_MOST_ROUNDS = 6


def simplify(graph: Graph) -> Graph:
    """Applies every rule until none fits. Rebuilding also folds constants, merges equal nodes and drops dead ones."""
    for _ in range(_MOST_ROUNDS):
        graph, changed = rewrite(graph, _RULES)
        if not changed:
            break
    return rewrite(graph, [siblings.merging_rule(graph)])[0]
