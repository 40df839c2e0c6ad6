"""The memory and the CUDA graphs of one run at a time, and that run's path through the segments."""

from __future__ import annotations

import ctypes
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from tensmith.dtypes import Array, DType
from tensmith.runtime.abi import SITE_SHIFT, Fault
from tensmith.runtime.checks import Shape
from tensmith.runtime.executable import error_of
from tensmith.runtime.gpu import resources
from tensmith.runtime.gpu.cublas import Cublas
from tensmith.runtime.gpu.formulas import Values, evaluate
from tensmith.runtime.gpu.graphs import Recording, Work, record
from tensmith.runtime.gpu.launches import ALIGNMENT, HOST_STATUS, OFFERED, STATUS, TABLE, Launch
from tensmith.runtime.gpu.loaded import Loaded
from tensmith.runtime.gpu.resources import DeviceMemory, PinnedMemory, Resource
from tensmith.runtime.watch import Stop, check_stop
from tensmith.sym import round_up
from tensmith.target.cuda_driver import checked

MOST_GRAPHS = 128  # of a context, which drops the one that it has not used for longest
_MOST_STEPS = 512
_REPEATS = 8  # of a kernel between two events, which cost as much as a small kernel does


class Port:
    """An input or output. A NumPy array passes through pinned memory, which is allocated when one first does."""

    def __init__(self, cuda: Any, dtype: DType, word: int) -> None:
        self._cuda, self.word, self.dtype = cuda, word, dtype
        self._pinned: PinnedMemory | None = None
        self.array: Array = np.empty(0, dtype.numpy)

    def staging(self, shape: Shape) -> int:
        """Makes `array` a view of pinned memory with this shape, and gives its address."""
        if self._pinned is None or self.array.shape != shape:
            size = math.prod(shape) * self.dtype.size
            if self._pinned is None or self._pinned.bytes.size < size:
                self._pinned = PinnedMemory(self._cuda, _grown(self._pinned.bytes.size if self._pinned else 0, size))
            self.array = self._pinned.bytes[:size].view(self.dtype.numpy).reshape(shape)
        return self._pinned.address


class Step(NamedTuple):
    """A segment at one set of sizes, which have passed its checks and fit the arenas."""

    number: int
    values: Values
    sizes: list[Any]
    grids: tuple[tuple[str, int], ...]  # for each dynamic number of blocks
    shapes: Sequence[Shape]  # of the outputs, in the last segment


class GpuContext:
    """A run is `start`, which stops before the last segment since that needs the outputs' addresses, and `finish`."""

    def __init__(self, cuda: Any, loaded: Loaded) -> None:
        self._cuda, self._loaded, self._segments = cuda, loaded, loaded.program.segments
        artifact, program = loaded.artifact, loaded.program
        ports = [Port(cuda, spec.dtype, word) for word, spec in enumerate(artifact.inputs + artifact.outputs, TABLE)]
        self.inputs, self.outputs = ports[: len(artifact.inputs)], ports[len(artifact.inputs) :]
        self._first_size = TABLE + len(ports)
        words = ctypes.c_int64 * (self._first_size + max(len(x.sizes) for x in self._segments))
        table = round_up(ctypes.sizeof(words), ALIGNMENT)
        self._block, self._host = DeviceMemory(cuda, table + program.size), PinnedMemory(cuda, table)
        self.words, self.stream = words.from_address(self._host.address), resources.new_stream(cuda)
        self._bases = {"number": 0, "weights": loaded.weights.address}
        self._bases |= {
            "block": self._block.address,
            "tensors": self._block.address + table,
            "host": self._host.address,
        }
        self._arenas: dict[str, DeviceMemory] = {}
        self._steps: dict[Hashable, Step] = {}
        self._graphs: OrderedDict[Hashable, Recording] = OrderedDict()
        self.lent: dict[int, int] = {}  # the address of each input that this run uses where it lies
        self._events: list[Resource] = []
        self._repeats = 1 if self._segments[1:] else _REPEATS  # they may spoil the data, which must then decide nothing
        self.clocks: Array | None = None  # if set, a run adds each kernel's seconds to it
        self._clear_status()

    def start(self, shapes: Sequence[Shape], offered: bool, stream: Any, stop: Stop | None) -> Step:
        """On inputs of these shapes, at the addresses in `words`, after the work on `stream`."""
        program = self._loaded.program
        if self.words[STATUS]:  # here, since Ctrl-C may cut short what follows a failed run
            self._clear_status()
        sizes = {name: shapes[number][axis] for name, number, axis in program.dimensions}
        sizes[OFFERED] = offered
        step = self._step(0, sizes)
        if program.lent:
            self._lend(step.values)
        while (segment := self._segments[step.number]).successors:
            check_stop(stop)
            self.finish(step, stream)
            sizes |= {name: step.values[value] for name, value in segment.assignments}
            sizes |= {name: self.words[word] for name, word in segment.reads}
            step = self._step(segment.successors[bool(step.values[segment.condition])], sizes)
        return step

    def _lend(self, values: Values) -> None:
        lent = self._loaded.program.lent
        self.lent = {x: self.words[TABLE + x] for _, x, taken in lent if values[taken]}
        self._bases |= {arena: self.lent.get(x) or self._arenas[arena].address for arena, x, _ in lent}

    def finish(self, step: Step, stream: Any) -> None:
        """Runs the step, and waits for its end."""
        if not self._segments[step.number].launches:
            return
        if step.sizes:
            self.words[self._first_size : self._first_size + len(step.sizes)] = step.sizes
        if self.clocks is not None:
            self._clock(step, stream, self.clocks)
        else:
            self._replay(self._recording(step, "whole"), step, stream)
        if (status := self.words[STATUS]) and (self.clocks is None or self._repeats == 1):
            raise error_of(status, self._loaded.artifact)

    def _step(self, number: int, sizes: Mapping[str, int]) -> Step:
        if (step := self._steps.get(key := (number, *sizes.items()))) is None:
            step = self._new_step(number, sizes)
            if len(self._steps) >= _MOST_STEPS:
                self._steps.clear()
            self._steps[key] = step
        return step

    def _new_step(self, number: int, sizes: Mapping[str, int]) -> Step:
        loaded, segment = self._loaded, self._segments[number]
        values = evaluate(segment.formulas, sizes)
        for condition, site in segment.checks:
            if not values[condition]:
                raise error_of(Fault.BAD_SHAPE | site << SITE_SHIFT, loaded.artifact)
        for arena, size in segment.needs:
            if arena not in self._arenas or self._arenas[arena].size < values[size]:
                self._grow(arena, values[size], keep=number > 0)
        grids = tuple((name, loaded.grid(values[name])) for name in self._dynamic_blocks[number])
        shapes: list[Any] = [] if segment.successors else [spec.shape for spec in loaded.artifact.outputs]
        for output, shape in loaded.program.shapes if shapes else ():
            shapes[output] = tuple([values[size] for size in shape])
        return Step(number, values, [values[size] for size in segment.sizes], grids, shapes)

    @cached_property
    def _dynamic_blocks(self) -> list[set[str]]:
        return [{x.blocks for x in segment.launches if isinstance(x.blocks, str)} for segment in self._segments]

    def _grow(self, arena: str, size: int, keep: bool) -> None:
        """Graphs hold the old address, and if this fails then the steps no longer fit."""
        self._graphs.clear()
        self._steps.clear()
        old = self._arenas.pop(arena, None)
        size, old = _grown(old.size if old else 0, size), old if keep else None
        new = DeviceMemory(self._cuda, size)
        if old:
            resources.copy(self._cuda, new.address, old.address, old.size)
        self._bases[arena] = new.address
        self._arenas[arena] = new

    def _recording(self, step: Step, kind: str) -> Recording:
        if (found := self._graphs.get(key := (kind, step.number, step.grids, *self.lent.values()))) is None:
            found = self._graphs[key] = record(self._cuda, self._loaded, self._bases, self._work(step, kind))
            if len(self._graphs) > MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return found

    def _work(self, step: Step, kind: str) -> Iterator[Work]:
        """`kind` is "whole", "bare" for no copies of inputs and outputs, or "clocked" for events between kernels."""
        grids, repeats = Values(step.grids), self._repeats if kind == "clocked" else 1
        groups = groupby(self._segments[step.number].launches, lambda x: x.clock)
        for number, (clock, group) in enumerate(groups):
            launches = [replace(x, blocks=grids[x.blocks]) for x in group if grids[x.blocks] > 0]
            yield from [self._event(number)] if kind == "clocked" else ()
            yield from launches * (kind != "bare" if clock is None else repeats)
        yield from [self._event(number + 1)] if kind == "clocked" else ()

    def _replay(self, recording: Recording, step: Step, stream: Any) -> None:
        try:
            self._issue(recording, step, stream)
        finally:  # the next run overwrites the table, so even Ctrl-C has to wait
            checked(self._cuda.cuStreamSynchronize(stream))

    def _issue(self, recording: Recording, step: Step, stream: Any) -> None:
        for x in recording:
            if isinstance(x, Launch):
                self._cublas.multiply(stream, *[self._bases[base] + step.values[n] for base, n in x.arguments])
            else:
                checked(self._cuda.cuGraphLaunch(x.handle, stream))

    @cached_property
    def _cublas(self) -> Cublas:
        return Cublas(self._cuda)

    def _clear_status(self) -> None:
        self.words[STATUS], self.words[HOST_STATUS] = 0, self._host.address
        resources.copy(self._cuda, self._block.address, self._host.address, TABLE * ctypes.sizeof(ctypes.c_int64))

    def _event(self, number: int) -> Resource:
        self._events += [resources.new_event(self._cuda) for _ in range(len(self._events), number + 1)]
        return self._events[number]

    def _clock(self, step: Step, stream: Any, seconds: Array) -> None:
        self._replay(self._recording(step, "clocked"), step, stream)
        clocks = [clock for clock, _ in groupby(x.clock for x in self._segments[step.number].launches)]
        for clock, events in zip(clocks, pairwise(self._events), strict=False):
            if clock is not None:
                seconds[clock] += resources.seconds_between(self._cuda, *events) / self._repeats

    def time(self, step: Step, number: int) -> float:
        """The mean seconds of so many repeats of a run that was this one step. Its inputs are not copied again."""
        cuda, stream, start, end = self._cuda, self.stream.handle, self._event(0), self._event(1)
        bare = self._recording(step, "bare")
        try:
            self._issue(bare, step, stream)  # keeps the GPU busy until the others follow
            checked(cuda.cuEventRecord(start.handle, stream))
            for _ in range(number):
                self._issue(bare, step, stream)
            checked(cuda.cuEventRecord(end.handle, stream))
        finally:  # the next run may use this memory from another stream
            checked(cuda.cuStreamSynchronize(stream))
        return resources.seconds_between(cuda, start, end) / number


def _grown(before: int, needed: int) -> int:
    """By half at least, so that growing a little at a time takes amortised constant time."""
    return max(needed, before + before // 2)
