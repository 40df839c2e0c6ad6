from itertools import combinations

import numpy as np

from tensmith.runtime.overlap import suspect_pairs


def test_every_pair_that_shares_memory_is_a_suspect():
    rng, memory = np.random.default_rng(0), np.zeros(200, np.int16)
    for count in [*range(12), *[30] * 40]:
        arrays = [
            memory[start:][: rng.integers(40)][:: rng.choice([1, 3, -1])] for start in rng.integers(0, 200, count)
        ]
        sharing = {(i, j) for i, j in combinations(range(count), 2) if np.shares_memory(arrays[i], arrays[j])}
        assert sharing <= set(suspect_pairs(arrays))


def test_many_neighbours_are_not_suspects():
    assert not suspect_pairs(list(np.zeros((1000, 4))))
