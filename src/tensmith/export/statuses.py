"""What a library's functions return: a model's own faults, and these."""

from enum import IntEnum

from tensmith.runtime import abi
from tensmith.runtime.abi import Fault
from tensmith.target import Target


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 16  # the numbers below are left to the faults
    SMALL_BUFFER = 17
    RESULTS_WAITING = 18
    BUSY = 19
    WRONG_CPU = 20
    BAD_FILE = 21
    BAD_WEIGHTS = 22


def messages(target: Target) -> dict[IntEnum, str]:
    """The text for every status, in order. A library's contexts have no watch, so its runs are never stopped."""
    needs = ", ".join(sorted(target.features)) or "only the architecture's own"
    return {
        Status.OK: "success",
        **{fault: abi.MEANINGS[fault] for fault in Fault if fault not in (Fault.NONE, Fault.STOPPED)},
        Status.BAD_ARGUMENT: "a pointer is null or misaligned, buffers overlap, or a number is out of range",
        Status.SMALL_BUFFER: "a buffer's capacity is below the bytes that its shape takes",
        Status.RESULTS_WAITING: "the run succeeded, and a result that did not fit its buffer is waiting to be fetched",
        Status.BUSY: "another thread is using this context",
        Status.WRONG_CPU: f"this processor lacks instructions that the library was built for ({needs})",
        Status.BAD_FILE: "the weights file cannot be opened or read",
        Status.BAD_WEIGHTS: "the weights file is damaged, or was not exported with this library",
    }
