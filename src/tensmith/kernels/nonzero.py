"""NonZero: count each chunk, add up the counts, then let each chunk write its own part."""

from collections.abc import Iterator, Sequence

from tensmith import sym
from tensmith.compute.lower import read
from tensmith.compute.regions import Cut, Span
from tensmith.dtypes import int32, int64
from tensmith.graph import TensorType
from tensmith.kernels.base import Kernel, Launch, NoKnobs, Operands, Scratch
from tensmith.loops.builder import Register, index_from, loop, when
from tensmith.loops.expr import cast, const, select
from tensmith.loops.vectors import across_lanes, lane_mask, vector_steps
from tensmith.ops.control import NonZero
from tensmith.sym import Dim

_CHUNKS = Cut(1 << 13)


class NonZeroKernel(Kernel[NonZero, NoKnobs]):
    name, runs = "nonzero", NonZero

    @property
    def _span(self) -> Span:
        return Span.whole(self.problem.inputs[0].size)

    def temporaries(self) -> Sequence[TensorType]:
        return [TensorType(int64, (sym.maximum(_CHUNKS.count(self._span), 1),))]

    def measure(self, operands: Operands) -> Iterator[Launch]:
        counts, lanes = operands.temporaries[0].base, self.target.lanes(int32)

        def count(task: Dim, scratch: Scratch) -> None:
            chunk, found = _CHUNKS.piece(self._span, task), Register(const(0, int32, lanes))
            for start, active in vector_steps(chunk.size, lanes):
                hits = cast(read(operands.inputs[0], [chunk.start + start], 0, lanes, active), int32)
                mask = lane_mask(active, lanes)
                found.set(found.get() + (hits if mask is None else select(mask, hits, 0)))
            counts[task] = cast(across_lanes("add", found.get()), int64)

        def accumulate(task: Dim, scratch: Scratch) -> None:
            total = Register(0)
            with loop(_CHUNKS.count(self._span)) as chunk:
                found, counts[chunk] = counts[chunk], total.get()
                total.set(total.get() + found)
            operands.sizes[0] = total.get()

        yield Launch(_CHUNKS.count(self._span), count)
        yield Launch(1, accumulate)

    def launches(self, operands: Operands) -> Iterator[Launch]:
        def write(task: Dim, scratch: Scratch) -> None:
            chunk, written = _CHUNKS.piece(self._span, task), Register(operands.temporaries[0].base[task])
            with loop(chunk.size, chunk.start) as position, when(read(operands.inputs[0], [position])):
                operands.outputs[0].base[index_from(written.get())] = position
                written.set(written.get() + 1)

        yield Launch(_CHUNKS.count(self._span), write)
