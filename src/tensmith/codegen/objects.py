"""LLVM modules to object code, through the cache, and in several processes when that pays."""

from __future__ import annotations

import hashlib
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from tensmith.codegen import llvm_driver
from tensmith.codegen.cache import KernelCache, cache_folder
from tensmith.codegen.llvm_driver import Machine
from tensmith.target import Target, available_cores

_TEXT_FOR_A_PROCESS = 150_000  # characters that take LLVM somewhat longer than a child takes to start
_MOST_PROCESSES = 16


def compile_modules(modules: Sequence[str], target: Target) -> list[bytes]:
    """A position-independent ELF object for each module."""
    machine, store = _machine(target), KernelCache(cache_folder() / "kernels")
    keys = {text: _key(text, machine) for text in modules}
    objects = {text: code for text, key in keys.items() if (code := store.get(key)) is not None}

    def finish(text: str, code: bytes) -> None:
        objects[text] = code
        store.put(keys[text], code)

    missing = sorted((text for text in keys if text not in objects), key=len, reverse=True)
    if (children := _children_worth_starting(missing)) > 0:
        _compile_together(deque(missing), machine, children, finish)
    for text in missing:
        if text not in objects:  # there were no children, or the one that took it failed
            finish(text, llvm_driver.object_code(text, machine))
    return [objects[text] for text in modules]


def assembly(module: str, target: Target) -> str:
    return llvm_driver.assembly(module, _machine(target))


def _machine(target: Target) -> Machine:
    return target.triple, ",".join(f"+{feature}" for feature in sorted(target.features))


@cache
def _compiler() -> bytes:
    """All but the text and the machine that decides an object. LLVM's options are in the driver's source."""
    return hashlib.sha256(repr(llvm_driver.VERSION).encode() + Path(llvm_driver.__file__).read_bytes()).digest()


def _key(text: str, machine: Machine) -> str:
    return hashlib.sha256(_compiler() + repr(machine).encode() + text.encode()).hexdigest()


def _children_worth_starting(texts: Sequence[str]) -> int:
    wanted = min(len(texts), sum(map(len, texts)) // _TEXT_FOR_A_PROCESS, _MOST_PROCESSES)
    return min(wanted, available_cores()) - 1 if wanted > 1 and sys.executable else 0


def _compile_together(queue: deque[str], machine: Machine, children: int, finish: Callable[[str, bytes], None]) -> None:
    """One lock serialises LLVM within a process. This one works too, so it never waits for a child to start."""

    def taken() -> Iterator[str]:
        with suppress(IndexError):
            while True:
                yield queue.popleft()

    def feed(child: subprocess.Popen[bytes]) -> None:
        assert child.stdin and child.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.load(child.stdout)
            for text in taken():
                pickle.dump((text, machine), child.stdin)
                child.stdin.flush()
                finish(text, pickle.load(child.stdout))

    with ThreadPoolExecutor(children) as threads, ExitStack() as stack:
        feeding = []
        with suppress(OSError):
            for _ in range(children):
                feeding.append(threads.submit(feed, stack.enter_context(_child())))
        for text in taken():
            finish(text, llvm_driver.object_code(text, machine))
        for future in feeding:
            future.result()


@contextmanager
def _child() -> Iterator[subprocess.Popen[bytes]]:
    """Started by its path, because `-m` would import the whole package first."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(entry for entry in sys.path if entry)}
    command, pipe = [sys.executable, "-P", llvm_driver.__file__], subprocess.PIPE
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)
    try:
        yield child
    finally:
        child.kill()
        with suppress(BrokenPipeError), child:  # closes the pipes and waits
            pass
