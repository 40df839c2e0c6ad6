"""Shares out copying, which releases the GIL, among threads."""

from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from typing import TypeVar

from tensmith.limits import has_room_for_threads
from tensmith.target import available_cores

T = TypeVar("T")

_BYTES_FOR_A_THREAD = 8 << 20
_MOST_THREADS = 4  # they wait on memory, and each may hold a copy of its job's data


def drain(jobs: list[T], work: Callable[[T], object], size: int) -> None:
    """Pops each job and does it. `size` is the bytes that they move in all, which decides how many threads help."""
    failures, helpers = list[Exception](), list[Thread]()

    def take_jobs() -> None:
        while not failures:
            try:
                job = jobs.pop()
            except IndexError:
                return
            try:
                work(job)
            except Exception as error:
                failures.append(error)

    try:
        # An executor would refuse all work once the main thread has ended.
        with suppress(RuntimeError):  # the system allows no more threads
            for _ in range(_helpers_for(size)):
                (helper := Thread(target=take_jobs)).start()
                helpers.append(helper)
        take_jobs()
    finally:
        jobs.clear()  # after Ctrl-C too, no helper may outlive the file or memory that it works on
        for helper in helpers:
            helper.join()
    if failures:
        raise failures[0]


def _helpers_for(size: int) -> int:
    if size < 2 * _BYTES_FOR_A_THREAD:
        return 0
    count = min(size // _BYTES_FOR_A_THREAD, _MOST_THREADS, available_cores()) - 1
    return count if has_room_for_threads(count, besides=2 * size) else 0
