import itertools

import numpy as np

from tensmith.dispatch.space import ConfigSpace
from tensmith.dispatch.workload import Choice

TILED = Choice("tiled", {"rows": 6, "order": "ij", "prefetch": True})
PLAIN = Choice("plain", {})
SPACE = ConfigSpace([(TILED, {"rows": [2, 4, 8, 32], "order": ["ij", "ji"]}), (PLAIN, {})])


def test_it_holds_every_combination_and_the_defaults():
    combinations = itertools.product([2, 4, 6, 8, 32], ["ij", "ji"])
    expected = {PLAIN, *(Choice("tiled", {"rows": r, "order": o, "prefetch": True}) for r, o in combinations)}
    shuffled = list(SPACE.shuffled(np.random.default_rng(0)))
    assert set(SPACE) == set(shuffled) == expected
    assert len(SPACE) == len(shuffled) == 11


def test_neighbours_and_mutations_differ_in_one_knob():
    expected = {x for x in SPACE if len(x.config.items() - TILED.config.items()) == 1}
    rng = np.random.default_rng(0)
    assert set(SPACE.neighbours(TILED)) == {SPACE.mutated(TILED, rng) for _ in range(200)} == expected
    assert SPACE.mutated(PLAIN, rng) == PLAIN


def test_another_workloads_choice_moves_to_the_nearest_values():
    foreign = Choice("tiled", {"rows": 18, "order": "kij", "depth": 3})
    assert SPACE.nearest(foreign) == Choice("tiled", {"rows": 32, "order": "ij", "prefetch": True})
    assert SPACE.nearest(Choice("other", {})) is None
