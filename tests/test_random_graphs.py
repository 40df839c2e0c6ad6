import pytest
from random_graphs import check
from random_plans import seeds


@pytest.mark.parametrize("seed", seeds(250))
def test_a_random_graph_agrees_with_the_oracles(seed):
    check(seed)
