"""The constants of a model, packed into one block in the order that kernels first read them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from tensmith.dtypes import Array
from tensmith.graph import Value
from tensmith.runtime.abi import ALIGNMENT
from tensmith.runtime.disposable import Disposal, is_disposed_of
from tensmith.runtime.memory import allocate_weights
from tensmith.runtime.parallel import drain
from tensmith.sym import round_up


@dataclass(frozen=True)
class Weight:
    offset: int


@dataclass(frozen=True)
class Packing:
    """`pack` may read no constant but the one that it is given, since the others may have been disposed of."""

    name: Hashable  # tells apart the ways of packing one constant
    pack: Callable[[Array], Array] = field(compare=False)  # it may return a view, which is copied once


class Weights:
    """Most are packed only as the block is filled, so that there is never a second packed copy of them all."""

    def __init__(self) -> None:
        self._parts: list[tuple[slice, Array, Packing | None]] = []
        self._places: dict[Hashable, Weight] = {}
        self._packed_bytes: dict[Hashable, int] = {}
        self._size = 0

    def place(self, value: Value, packing: Packing | None = None) -> Weight:
        """Where the constant lies in the block, as it is or rearranged."""
        if (key := (value, packing)) not in self._places:
            array, kind = value.data, (value.type, packing)
            assert array is not None and not is_disposed_of(array)
            if packing and kind not in self._packed_bytes:  # the first of its kind shows how large they all are
                array, packing = packing.pack(array), None
                self._packed_bytes[kind] = array.nbytes
            start = round_up(self._size, ALIGNMENT)
            self._places[key], self._size = Weight(start), start + self._packed_bytes.get(kind, array.nbytes)
            self._parts.append((slice(start, self._size), array, packing))
        return self._places[key]

    def block(self) -> Array:
        """Only once: it lets go of each array that it has copied."""
        block, disposal = allocate_weights(self._size), Disposal(source for _, source, _ in self._parts)

        def fill(part: tuple[slice, Array, Packing | None]) -> None:
            span, source, packing = part
            array = packing.pack(source) if packing else source
            np.copyto(block[span].view(array.dtype).reshape(array.shape), array)
            disposal.done_with(source)

        drain(self._parts, fill, self._size)
        return block
