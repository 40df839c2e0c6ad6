"""Packed weights that several models of one process share, such as those for a decoder's prompt and for its steps."""

from __future__ import annotations

from contextvars import ContextVar
from threading import Lock
from weakref import WeakValueDictionary

import numpy as np
from xxhash import xxh3_128_digest

from tensmith import extensions
from tensmith.dtypes import Array
from tensmith.plan.packings import WORTH_SHARING
from tensmith.runtime.abi import ALIGNMENT
from tensmith.runtime.memory import allocate_weights
from tensmith.sym import round_up

_PAGE_BYTES = 4096
_BLOCK_BYTES = 64 << 20  # only the pages that are filled take memory

# While this is set, a build keeps its large weights there. Its artifact is then of use in this process only.
current_pool: ContextVar[WeightPool | None] = ContextVar("weight pool", default=None)
extensions.watch(current_pool.get)  # such a build holds addresses in this process


def alignment_for(size: int) -> int:
    """Weights that stream from main memory can take half as long again on Zen 4 unless they start a page."""
    return _PAGE_BYTES if size >= WORTH_SHARING else ALIGNMENT


class Block:
    """Weights that one build added. It lives as long as an artifact reads any of them."""

    def __init__(self, size: int) -> None:
        self.memory, self._used = allocate_weights(size), 0
        self.offsets: dict[bytes, int] = {}  # by digest

    def __len__(self) -> int:
        return self._used

    def fits(self, data: Array) -> bool:
        return self._used + data.size <= self.memory.size

    def add(self, digest: bytes, data: Array) -> None:
        self.offsets[digest] = start = self._used
        self.memory[start : start + data.size], self._used = data, round_up(start + data.size, _PAGE_BYTES)


class WeightPool:
    """Finds weights by their packed bytes, so an entry is never stale. It keeps no block alive."""

    def __init__(self) -> None:
        self._blocks, self._lock = WeakValueDictionary[bytes, Block](), Lock()

    def place(self, array: Array, own: list[Block]) -> tuple[Block, int]:
        """The block and offset of these bytes. New ones go into the build's `own` blocks, which it may add to."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        digest = xxh3_128_digest(data.data)
        with self._lock:
            if (block := self._blocks.get(digest)) is None:
                if (block := next((block for block in own if block.fits(data)), None)) is None:
                    own.append(block := Block(max(data.size, _BLOCK_BYTES)))
                block.add(digest, data)
                self._blocks[digest] = block
        return block, block.offsets[digest]
