"""The constants of a model, packed into one block in the order that kernels first read them."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Thread

import numpy as np

from tensmith.dtypes import Array
from tensmith.graph import Value
from tensmith.runtime.abi import ALIGNMENT, HUGE_PAGE
from tensmith.runtime.memory import allocate_weights, let_go_of_pages
from tensmith.target import available_cores

_FOR_A_THREAD = 8 << 20  # bytes
_MOST_THREADS = 4  # each holds a packed copy of one constant


@dataclass(frozen=True)
class Weight:
    offset: int


@dataclass(frozen=True)
class Packing:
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
            assert array is not None
            if packing and kind not in self._packed_bytes:  # the first of its kind shows how large they all are
                array, packing = packing.pack(array), None
                self._packed_bytes[kind] = array.nbytes
            start = -(-self._size // ALIGNMENT) * ALIGNMENT
            self._places[key], self._size = Weight(start), start + self._packed_bytes.get(kind, array.nbytes)
            self._parts.append((slice(start, self._size), array, packing))
        return self._places[key]

    def block(self) -> Array:
        """Only once: it lets go of each array that it has copied."""
        block = allocate_weights(self._size)
        _in_threads(min(available_cores(), _MOST_THREADS, self._size // _FOR_A_THREAD), lambda: self._fill(block))
        return block

    def _fill(self, block: Array) -> None:
        while True:
            try:
                span, source, packing = self._parts.pop()
            except IndexError:
                return
            array = packing.pack(source) if packing else source
            np.copyto(block[span].view(array.dtype).reshape(array.shape), array)
            if source.nbytes >= HUGE_PAGE:
                let_go_of_pages(source)


def _in_threads(count: int, work: Callable[[], None]) -> None:
    """In this thread and any more that start. An executor would refuse all work once the main thread has ended."""
    failures, helpers = list[Exception](), list[Thread]()

    def attempt() -> None:
        try:
            work()
        except Exception as error:
            failures.append(error)

    with suppress(RuntimeError):
        for _ in range(count - 1):
            (helper := Thread(target=attempt)).start()
            helpers.append(helper)
    attempt()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
