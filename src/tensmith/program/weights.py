"""The constants of a model, packed into one block in the order that kernels first read them."""

from collections.abc import Callable, Hashable, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from tensmith.dispatch.calibration import Calibration, Quantized
from tensmith.dtypes import Array
from tensmith.graph import Value
from tensmith.plan.packings import WORTH_SHARING
from tensmith.program.weight_pool import Block, WeightPool, alignment_for
from tensmith.runtime.disposable import Disposal, is_disposed_of
from tensmith.runtime.memory import address_of, allocate_weights
from tensmith.runtime.parallel import drain
from tensmith.sym import round_up
from tensmith.target.description import FP32

# While this is set, a build copies what it finds there in place of packing it, and adds the parts of its own block.
# It goes by constant and `Packing`, for one target.
already_packed: ContextVar[MutableMapping[Hashable, Array] | None] = ContextVar("already packed", default=None)


@dataclass(frozen=True)
class Weight:
    offset: int
    shared: int | None = None  # the number of a pool's block, if it does not lie in the model's own


@dataclass(frozen=True)
class Packing:
    """`pack` may read no constant but the one that it is given, since the others may have been disposed of."""

    name: Hashable  # tells apart the ways of packing one constant
    pack: Callable[[Array], Array] = field(compare=False)  # it may return a view, which is copied once
    pack_quantized: Callable[[Quantized], Array] | None = field(default=None, compare=False)
    precision: str = FP32

    def calibrated(self, calibration: Calibration | None) -> "Packing":
        """It takes a constant as the calibration rounded it, if that has it."""
        if not calibration or not (pack_quantized := self.pack_quantized):
            return self

        def pack(weights: Array) -> Array:
            quantized = calibration.for_weights(weights, self.precision)
            return pack_quantized(quantized) if quantized else self.pack(weights)

        return Packing((self.name, calibration.digest), pack)


class Weights:
    """Most are packed only as the block is filled, so that there is never a second packed copy of them all."""

    def __init__(self, pool: WeightPool | None = None, calibration: Calibration | None = None) -> None:
        self._pool, self._calibration, self._own_blocks = pool, calibration, list[Block]()
        self.shared: list[Block] = []  # the pool's blocks that it reads
        self._parts: list[tuple[slice, Array, Packing | None]] = []
        self._places: dict[Hashable, Weight] = {}
        self._packed_bytes: dict[Hashable, int] = {}
        self._size = 0
        self._packed, self._packed_spans = already_packed.get(), dict[Hashable, slice]()

    def place(self, value: Value, packing: Packing | None = None) -> Weight:
        """Where the constant lies in the block, as it is or rearranged."""
        packing = packing and packing.calibrated(self._calibration)
        if (key := (value, packing)) not in self._places:
            assert value.data is not None and not is_disposed_of(value.data)
            if self._pool and value.data.nbytes >= WORTH_SHARING:
                self._places[key] = self._in_pool(self._pool, packing.pack(value.data) if packing else value.data)
            elif packing and self._packed is not None:
                found = self._packed.get(key)
                source = (value.data, packing, (value.type, packing)) if found is None else (found, None, None)
                self._places[key], self._packed_spans[key] = self._in_block(*source), self._parts[-1][0]
            else:
                self._places[key] = self._in_block(value.data, packing, (value.type, packing))
        return self._places[key]

    def addresses(self) -> Weight:
        """Where the block holds the address of each of `shared`, since code holds none. Ask once all are placed."""
        if (key := "addresses") not in self._places:
            self._places[key] = self._in_block(np.array([address_of(block.memory) for block in self.shared], np.int64))
        return self._places[key]

    def _in_block(self, array: Array, packing: Packing | None = None, kind: Hashable = None) -> Weight:
        if packing and kind not in self._packed_bytes:  # the first of its kind shows how large they all are
            array, packing = packing.pack(array), None
            self._packed_bytes[kind] = array.nbytes
        size = self._packed_bytes.get(kind, array.nbytes)
        start = round_up(self._size, alignment_for(size))
        self._size = start + size
        self._parts.append((slice(start, self._size), array, packing))
        return Weight(start)

    def _in_pool(self, pool: WeightPool, array: Array) -> Weight:
        block, offset = pool.place(array, self._own_blocks)
        if block not in self.shared:
            self.shared.append(block)
        return Weight(offset, self.shared.index(block))

    def block(self) -> Array:
        """Only once: it lets go of each array that it has copied."""
        block, disposal = allocate_weights(self._size), Disposal(source for _, source, _ in self._parts)

        def fill(part: tuple[slice, Array, Packing | None]) -> None:
            span, source, packing = part
            array = packing.pack(source) if packing else source
            np.copyto(block[span].view(array.dtype).reshape(array.shape), array)
            disposal.done_with(source)

        drain(self._parts, fill, self._size)
        if self._packed is not None:
            self._packed.update({key: block[span] for key, span in self._packed_spans.items()})
        return block
