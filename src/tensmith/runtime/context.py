"""The support code that a process loads once, and the contexts that it makes."""

import weakref
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p

from tensmith.errors import RunError
from tensmith.runtime import abi
from tensmith.runtime.link import link
from tensmith.target import available_cores


class Support:
    """The loaded support code and its thread pool.

    Its workers never end, so get it from `load_support`, which keeps it.
    """

    def __init__(self, image: bytes) -> None:
        self._library = library = link([image], [abi.CREATE_POOL, abi.CREATE_CONTEXT, abi.DESTROY_CONTEXT, abi.TIME])
        self.create_context = CFUNCTYPE(c_void_p, c_void_p, c_int64, c_int64, c_int64)(library[abi.CREATE_CONTEXT])
        self.destroy_context = CFUNCTYPE(c_int32, c_void_p)(library[abi.DESTROY_CONTEXT])
        self.time = CFUNCTYPE(c_int64, *[c_void_p] * 5, c_int64)(library[abi.TIME])
        self.pool = CFUNCTYPE(c_void_p)(library[abi.CREATE_POOL])()
        if not self.pool:
            raise RunError("there is not enough memory for a thread pool")


_loaded: dict[bytes, Support] = {}


def load_support(image: bytes) -> Support:
    # Of two threads that get here together, both go on with the same one.
    return _loaded.get(image) or _loaded.setdefault(image, Support(image))


class Context:
    """The working memory of one run at a time. `fields` is indexed by `abi.Context`."""

    def __init__(self, support: Support, threads: int, arenas: int) -> None:
        address = support.create_context(support.pool, threads, available_cores() - 1, arenas)
        if not address:
            raise RunError("there is not enough memory to run the model")
        self.address = c_void_p(address)
        self.fields = (c_int64 * len(abi.Context)).from_address(address)
        weakref.finalize(self, support.destroy_context, address).atexit = False  # a daemon thread may be running in it
