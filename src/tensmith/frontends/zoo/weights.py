"""Seeded weights, scaled so that activations neither vanish nor explode."""

import math

import numpy as np

from tensmith.graph import Value, constant


class Weights:
    """The same calls in the same order always give the same numbers."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def draw(self, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> Value:
        """Uniform numbers, which are several times quicker to make than normal ones."""
        reach = deviation * math.sqrt(3)
        array = self._random.random(shape, np.float32)
        array *= 2 * reach
        array += mean - reach
        return constant(array)

    def filters(self, outputs: int, inputs: int, size: int) -> Value:
        """The factor of 2 makes up for the half that a ReLU cuts off."""
        return self.draw((outputs, inputs, size, size), math.sqrt(2 / (inputs * size * size)))

    def dense(self, inputs: int, outputs: int) -> tuple[Value, Value]:
        return self.draw((inputs, outputs), math.sqrt(1 / inputs)), self.draw((outputs,), 0.1)

    def affine(self, width: int, gain: float = 1.0) -> tuple[Value, Value]:
        """The scale and bias of a normalisation."""
        return self.draw((width,), 0.1 * gain, gain), self.draw((width,), 0.1 * gain)

    def statistics(self, width: int) -> tuple[Value, Value]:
        """The running mean and variance of a batch norm."""
        return self.draw((width,), 0.1), self.draw((width,), 0.1, 1.0)
