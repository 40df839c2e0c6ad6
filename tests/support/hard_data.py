"""Inputs and weights on which fast algorithms lose accuracy, and the bound that each output has to keep all the same.

Inputs are [batch, channels, *space]. For a matmul, the one axis of space is its rows.
"""

import numpy as np

from tensmith.kernels.conv.winograd import guard as winograd_guard
from tensmith.kernels.gemm.microkernels import paired, paired_guard

RELATIVE, ABSOLUTE = 1e-4, 1e-37


def _pixels(shape):
    return (shape[0], 1, *shape[2:])


def _channels(shape):
    return (1, shape[1], *[1] * (len(shape) - 2))


def _loud(rng, shape, share):
    """Mostly 1. The loudness varies, since a guard's weakest point is just below what it refuses."""
    return np.where(rng.random(shape) < share, 10 ** rng.uniform(0, 7, shape), 1)


def _patches(rng, shape, values):
    """Patches of five pixels a side, each with one of `values` in each channel."""
    coarse = rng.choice(values, (*shape[:2], *(n // 5 + 1 for n in shape[2:])))
    return coarse[np.ix_(*map(range, shape[:2]), *(np.arange(n) // 5 for n in shape[2:]))]


def _one_hot(shape, classes):
    channels = np.arange(shape[1]).reshape(_channels(shape))
    return np.isin(channels, classes) if isinstance(classes, list) else classes == channels


def _letterboxed(rng, shape):
    rows = np.arange(shape[2]).reshape(-1, *[1] * (len(shape) - 3))
    return np.where(abs(rows - shape[2] / 2) < shape[2] / 3, 255 * rng.random(shape), rng.choice([0, 1e-3]))


def _hot_neighbours(rng, shape):
    return rng.standard_normal(shape) * _loud(rng, shape, 1 / shape[1]).repeat(2, 1)[:, : shape[1]]


INPUTS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "rectified": lambda rng, shape: np.maximum(rng.standard_normal(shape) - 0.5, 0),
    "constant": lambda rng, shape: np.full(shape, 0.1),
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "lognormal": lambda rng, shape: np.exp(3 * rng.standard_normal(shape)),
    "one-hot": lambda rng, shape: _one_hot(shape, rng.integers(shape[1], size=_pixels(shape))),
    "segments": lambda rng, shape: _one_hot(shape, _patches(rng, _pixels(shape), range(shape[1]))),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 3 / shape[1]),
    "masked": lambda rng, shape: rng.random(shape) * _patches(rng, _pixels(shape), [0, 1, 1, 1]),
    "masked channels": lambda rng, shape: rng.random(shape) * _patches(rng, shape, [0, 0, 1]),
    "letterboxed": _letterboxed,
    "hot pixels": lambda rng, shape: rng.random(shape) * _loud(rng, _pixels(shape), 0.02),
    "hot values": lambda rng, shape: _loud(rng, shape, 0.03 / shape[1]),
    "hot neighbours": _hot_neighbours,
    "loud channels": lambda rng, shape: rng.standard_normal(shape) * _loud(rng, _channels(shape), 2 / shape[1]),
    "an offset": lambda rng, shape: rng.standard_normal(shape) + 1.7e6 * _one_hot(shape, 0),
    "flat but for two": lambda rng, shape: 1.1 + 10 ** rng.uniform(1, 5, _pixels(shape)) * _one_hot(shape, [0, 1]),
    "fading out": lambda rng, shape: rng.random(shape) * np.exp(-np.square(np.indices(shape)[2] % 16)),
    "any size": lambda rng, shape: rng.standard_normal(shape) * 10.0 ** _patches(rng, _pixels(shape), range(-44, 33)),
}


def _with_zeros(rng, shape):
    """Some outputs ignore the first channel, and there are stray zeros."""
    weights = rng.standard_normal(shape) * (rng.random(shape) > 0.01)
    weights[::3, 0] = 0
    return weights


def _scaled(weights, factors):
    return (weights.T * factors.T).T


def _fading(shape):
    """Like a blur, it all but ignores the ends of its window."""
    return np.exp(-2 * np.square(np.indices(shape[2:]) - 1).sum(0).clip(max=3))


# [outputs, channels, *window]
WEIGHTS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.random(shape),
    "with zeros": _with_zeros,
    "heavy-tailed": lambda rng, shape: rng.standard_t(2, shape),
    "pruned": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.5),
    "in any unit": lambda rng, shape: _scaled(rng.standard_normal(shape), 10 ** rng.uniform(-12, 2, shape[0])),
    "uneven": lambda rng, shape: _scaled(rng.standard_normal(shape), rng.lognormal(0, 1.5, shape[:2])),
    "fading": lambda rng, shape: rng.standard_normal(shape) * _fading(shape),
    "averaging": lambda rng, shape: rng.uniform(0.5, 1.5, shape),
    "luma": lambda rng, shape: _scaled(np.ones(shape), np.resize([0.299, 0.587, 0.114], shape[:2])),
    "box": lambda rng, shape: np.full(shape, 1 / 9),
}


def draw(table, name, rng, shape):
    return np.asarray(table[name](rng, tuple(shape)), np.float32)


def share_of_bound(result, product, x, weights):
    """The largest error of `result`, as a part of the bound. `product` computes it from float64 operands.

    It is infinite if terms that are all zero give anything else, or terms that are not negative give a negative.
    """
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    exact, sizes = product(x, weights), product(abs(x), abs(weights))
    errors = abs(result - exact) / (RELATIVE * sizes + ABSOLUTE)
    if result[sizes == 0].any() or (result[exact == sizes] < 0).any():
        return np.inf
    return np.nan_to_num(errors, nan=np.inf).max()


def change_guards(monkeypatch, passes):
    """Makes them pass everything or nothing, through what they know of the weights. The code stays as it is."""
    sensitivity = winograd_guard.sensitivity

    def insensitive(weights, *rest):
        found = sensitivity(np.random.default_rng(0).standard_normal(weights.shape, np.float32), *rest)
        return found._replace(energy_factors=0 * found.energy_factors, coherence=0 * found.coherence)

    monkeypatch.setattr(winograd_guard, "sensitivity", insensitive if passes else lambda *_: None)
    if passes:
        monkeypatch.setattr(paired_guard, "describe", lambda *_: [-1e30] * paired_guard.SIZE)
    else:
        monkeypatch.setattr(paired, "balance", lambda _: None)
