"""The constants of a model, packed into one block in the order that kernels first read them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from tensmith.dtypes import Array
from tensmith.graph import Value
from tensmith.runtime.abi import ALIGNMENT
from tensmith.runtime.memory import allocate_weights


@dataclass(frozen=True)
class Weight:
    offset: int


class Weights:
    def __init__(self) -> None:
        self._arrays: list[tuple[int, Array]] = []
        self._places: dict[Hashable, Weight] = {}
        self._size = 0

    def place(self, value: Value, pack: Callable[[Array], Array] | None = None, packing: Hashable = None) -> Weight:
        """`packing` tells apart the ways of packing one constant. `pack` may return a view: it is copied once."""
        assert value.data is not None
        if (key := (value, packing)) not in self._places:
            array = pack(value.data) if pack else value.data
            start = -(-self._size // ALIGNMENT) * ALIGNMENT
            self._arrays.append((start, array))
            self._places[key], self._size = Weight(start), start + array.nbytes
        return self._places[key]

    def block(self) -> Array:
        block = allocate_weights(self._size)
        for start, array in self._arrays:
            np.copyto(block[start : start + array.nbytes].view(array.dtype).reshape(array.shape), array)
        return block
