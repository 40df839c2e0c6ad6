import pytest
from random_graphs import check


@pytest.mark.parametrize("seed", range(200))
def test_a_random_graph_agrees_with_the_oracles(seed):
    check(seed)
