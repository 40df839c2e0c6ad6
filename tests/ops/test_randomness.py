import math

import numpy as np
from one_node import OneNode, Open, fixed

COUNT = 40_000


def assert_distributed(samples, cumulative):
    """Kolmogorov's test, at a level that chance fails once in 10^13 runs."""
    expected = np.vectorize(cumulative)(np.sort(samples, axis=None).astype(np.float64))
    assert np.abs(expected - np.linspace(0, 1, samples.size)).max() < 4 / math.sqrt(samples.size)


def test_uniform_numbers_differ_at_every_run():
    node = OneNode("RandomUniform", shape=[200, 200], low=-1.0, high=3.0)
    (first,), (second,) = node.run(), node.run()
    assert_distributed(first, lambda x: (x + 1) / 4)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.04
    assert abs(np.corrcoef(first.ravel()[1:], first.ravel()[:-1])[0, 1]) < 0.04


def test_a_seed_repeats_its_normal_numbers():
    like = Open(np.zeros(COUNT), "n")
    node, other = (OneNode("RandomNormalLike", like, mean=5.0, scale=2.0, seed=seed) for seed in (0.25, 0.5))
    (first,) = node.run()
    assert first.dtype == np.float64
    assert_distributed(first, lambda x: (1 + math.erf((x - 5) / 2 / math.sqrt(2))) / 2)
    assert (first == node.run()[0]).all() and (first != other.run()[0]).all()


def test_bernoulli():
    chances = np.tile(np.float32([0, 0.3, 1]), (COUNT, 1))
    share = OneNode("Bernoulli", chances).run()[0].mean(0)
    assert (share[0], share[2]) == (0, 1) and abs(share[1] - 0.3) < 0.02


def test_multinomial():
    logits = np.float32([[0, -np.inf, math.log(3), -np.inf], [-np.inf, 100, 100, 100]])
    (classes,) = OneNode("Multinomial", logits, sample_size=COUNT).run()
    shares = np.array([np.bincount(row, minlength=4) for row in classes]) / COUNT
    np.testing.assert_allclose(shares, [[1 / 4, 0, 3 / 4, 0], [0, 1 / 3, 1 / 3, 1 / 3]], rtol=0.08)


def test_dropout_only_in_training():
    x = np.full(COUNT, 3, np.float32)
    node = OneNode("Dropout", x, fixed(0.25, np.float32), np.array(True), outputs=2)
    y, kept = node.run()
    assert abs(kept.mean() - 0.75) < 0.02 and (y == 4 * kept).all()
    y, kept = node.run(x2=np.array(False))
    assert kept.all() and (y == x).all()
