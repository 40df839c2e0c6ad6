"""Memory for large outputs. The allocator would hand it back to the system, and each new page then costs a fault."""

import math
import weakref
from collections import deque
from functools import partial
from typing import Any

import numpy as np

from tensmith.dtypes import Array
from tensmith.runtime.abi import ALIGNMENT
from tensmith.runtime.memory import address_of

LARGE = 1 << 16  # bytes; for fewer, recycling costs about what it saves
_HEADROOM = 1.25  # for an output that grows from call to call, as a decoder's cache does


class Recycler:
    """For one output. It keeps at most one block: the last that no array refers to any more."""

    def __init__(self) -> None:
        self._spare: deque[memoryview] = deque(maxlen=1)
        self._lent: dict[int, tuple[weakref.ref[Array], memoryview]] = {}
        # An output that outlives its model must not keep a spare block alive too.
        self._give_back = partial(_give_back, weakref.ref(self))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        count = math.prod(shape)
        block = self._block(count * dtype.itemsize)
        array = np.frombuffer(block, dtype, count)  # its base is no array, so every view of it refers to this one
        loan = weakref.ref(array, self._give_back)
        self._lent[id(loan)] = loan, block
        return array.reshape(shape)

    def _block(self, size: int) -> memoryview:
        try:
            block = self._spare.pop()
        except IndexError:
            return _aligned(size)
        if size <= len(block) <= 2 * size:
            return block
        return _aligned(int(size * _HEADROOM) if size > len(block) else size)


def _aligned(size: int) -> memoryview:
    block = np.empty(size + ALIGNMENT, np.uint8)
    return block[-address_of(block) % ALIGNMENT :][:size].data


def _give_back(owner: weakref.ref[Recycler], loan: weakref.ref[Array]) -> None:
    if recycler := owner():
        recycler._spare.append(recycler._lent.pop(id(loan))[1])
