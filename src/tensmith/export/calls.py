"""A library's `sizes`, `run` and `fetch`: the checks on a caller's tensors, around the model's entry points."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from itertools import accumulate
from operator import mul, or_

from tensmith.codegen.system import as_pointer, as_word, words_at
from tensmith.dtypes import float64, int32, int64, pointer, uint64
from tensmith.export.data import text_in
from tensmith.export.statuses import Status
from tensmith.loops.builder import (
    Pointer,
    Register,
    call,
    index_from,
    local,
    loop,
    on_leaving,
    otherwise,
    return_,
    when,
)
from tensmith.loops.expr import FALSE, Expr, cast, const, equal, maximum, minimum
from tensmith.runtime import abi
from tensmith.runtime.abi import Fault
from tensmith.runtime.artifact import Artifact, TensorSpec
from tensmith.sym import Dim

PLACES = "tensmith_places"


class Context(IntEnum):
    """The words of a library's context."""

    MODEL = 0
    WEIGHTS = 1
    WORKSPACE = 2  # the support code's context
    BUSY = 3
    PLACE = 4  # of the last failure, or null
    HAS_RESULTS = 5
    RESULTS = 6  # the last run's outputs as the model describes them, then for each whether it lies in the workspace


class _Field(IntEnum):
    """The words of the header's tensor."""

    DATA = 0
    CAPACITY = 1
    BYTES = 2
    SHAPE = 3


def return_if(condition: Expr, status: Status | Fault) -> None:
    with when(condition):
        return_(const(status, int32))


def most_axes(artifact: Artifact) -> int:
    """The highest rank of an input or output. At least 1, since C has no empty arrays."""
    return max([1, *(len(spec.shape) for spec in (*artifact.inputs, *artifact.outputs))])


@dataclass(frozen=True)
class _Tensor:
    spec: TensorSpec
    place: int
    given: Pointer  # the caller's struct
    words: Pointer  # as the model takes it

    def dimensions(self) -> list[Expr]:
        return [self.words[1 + axis] for axis in range(len(self.spec.shape))]

    def is_unknown(self) -> Expr:
        """After `sizes`: whether its shape depends on the data."""
        pairs = zip(self.spec.shape, self.dimensions(), strict=True)
        return reduce(or_, (equal(size, abi.UNKNOWN_SIZE) for dim, size in pairs if isinstance(dim, str)), FALSE)

    def byte_count(self) -> Expr:
        """A product of floats is exact for any size that exists, and does not wrap around for others."""
        first: Expr = const(float(self.spec.dtype.size), float64)
        product = reduce(mul, (cast(maximum(size, 0), float64) for size in self.dimensions()), first)
        return cast(minimum(product, 2.0**62), int64)

    def describe(self) -> None:
        """Tells the caller its shape and size."""
        for axis, size in enumerate(self.dimensions()):
            self.given[_Field.SHAPE + axis] = size
        self.given[_Field.BYTES] = self.byte_count()

    def fits(self) -> Expr:
        return cast(self.byte_count(), uint64) <= cast(self.given[_Field.CAPACITY], uint64)

    def is_misplaced(self) -> Expr:
        data = self.given[_Field.DATA]
        return (self.byte_count() > 0) & (equal(data, 0) | ~equal(data & (self.spec.dtype.size - 1), 0))


class Calls:
    """Each public method traces the function of its name."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact, self._stride = artifact, _Field.SHAPE + most_axes(artifact)
        self._flags = Context.RESULTS + _word_count(artifact.outputs)
        self.context_words = self._flags + len(artifact.outputs)
        self.places = [
            *artifact.sites,
            *(f"input {spec}" for spec in artifact.inputs),
            *(f"output {spec}" for spec in artifact.outputs),
        ]

    def sizes(self, address: Expr, given_inputs: Expr, given_outputs: Expr) -> None:
        with _holding(address) as context:
            inputs = self._inputs(given_inputs)
            outputs = self._outputs(given_outputs, local(int64, _word_count(self._artifact.outputs)))
            _find_sizes(context, inputs, outputs)

    def run(self, address: Expr, given_inputs: Expr, given_outputs: Expr) -> None:
        with _holding(address) as context:
            context[Context.HAS_RESULTS] = 0
            inputs, outputs = self._inputs(given_inputs), self._outputs(given_outputs, context + Context.RESULTS)
            _find_sizes(context, inputs, outputs)
            for number, y in enumerate(outputs):
                context[self._flags + number] = cast(y.is_unknown(), int64)
            for x in (*inputs, *outputs):  # one of unknown shape has 0 bytes so far
                _fail_if(context, ~x.fits(), Status.SMALL_BUFFER, x.place)
                _fail_if(context, x.is_misplaced(), Status.BAD_ARGUMENT, x.place)
                x.words[0] = x.given[_Field.DATA]
            _check_apart(context, inputs, outputs, len(self._artifact.sites))
            workspace, weights = as_pointer(context[Context.WORKSPACE]), as_pointer(context[Context.WEIGHTS])
            _pass_on(context, call(abi.RUN, workspace, weights, _first_word(inputs), _first_word(outputs)))
            context[Context.HAS_RESULTS] = 1
            self._copy_results(context, outputs)

    def fetch(self, address: Expr, given_outputs: Expr) -> None:
        with _holding(address) as context:
            return_if(equal(context[Context.HAS_RESULTS], 0), Status.BAD_ARGUMENT)
            self._copy_results(context, self._outputs(given_outputs, context + Context.RESULTS))

    def _inputs(self, given: Expr) -> list[_Tensor]:
        specs = self._artifact.inputs
        return self._tensors(specs, given, local(int64, _word_count(specs)), len(self._artifact.sites))

    def _outputs(self, given: Expr, words: Pointer) -> list[_Tensor]:
        specs = self._artifact.outputs
        return self._tensors(specs, given, words, len(self.places) - len(specs))

    def _tensors(self, specs: Sequence[TensorSpec], given: Expr, words: Pointer, first_place: int) -> list[_Tensor]:
        return_if(equal(given, 0) if specs else FALSE, Status.BAD_ARGUMENT)
        starts = accumulate((1 + len(spec.shape) for spec in specs), initial=0)
        return [
            _Tensor(spec, first_place + number, words_at(given) + number * self._stride, words + start)
            for number, (spec, start) in enumerate(zip(specs, starts, strict=False))
        ]

    def _copy_results(self, context: Pointer, outputs: Sequence[_Tensor]) -> None:
        """Copies out each output whose size depended on the data, if it fits the caller's buffer."""
        status = Register(const(Status.OK, int32))
        for number, y in enumerate(outputs):
            if any(isinstance(dim, str) for dim in y.spec.shape):
                with when(~equal(context[self._flags + number], 0)):
                    y.describe()
                    with when(y.fits()):
                        _fail_if(context, y.is_misplaced(), Status.BAD_ARGUMENT, y.place)
                        destination, source = as_pointer(y.given[_Field.DATA]), as_pointer(y.words[0])
                        call("memcpy", destination, source, y.byte_count(), result=pointer)
                    with otherwise():
                        status.set(Status.RESULTS_WAITING)
        return_(status.get())


def _word_count(specs: Sequence[TensorSpec]) -> int:
    return sum(1 + len(spec.shape) for spec in specs)


def _first_word(tensors: Sequence[_Tensor]) -> Expr:
    return tensors[0].words.address if tensors else as_pointer(0)


@contextmanager
def _holding(address: Expr) -> Iterator[Pointer]:
    """Two threads in one context would write over each other's memory, so the second is turned away."""
    return_if(equal(address, 0), Status.BAD_ARGUMENT)
    context = words_at(address)
    busy = context + Context.BUSY
    return_if(~equal(busy.atomic("swap", 1), 0), Status.BUSY)

    def let_go() -> None:
        busy.atomic("swap", 0)

    with on_leaving(let_go):
        context[Context.PLACE] = 0
        yield context


def _fail_if(context: Pointer, condition: Expr, status: Status | Fault, place: Dim) -> None:
    with when(condition):
        context[Context.PLACE] = as_word(text_in(PLACES, place))
        return_(const(status, int32))


def _pass_on(context: Pointer, status: Expr) -> None:
    """Returns the fault in a model's status, if there is one."""
    with when(~equal(status, 0)):
        context[Context.PLACE] = as_word(text_in(PLACES, index_from(cast(status >> abi.SITE_SHIFT, int64))))
        return_(status & (1 << abi.SITE_SHIFT) - 1)


def _find_sizes(context: Pointer, inputs: Sequence[_Tensor], outputs: Sequence[_Tensor]) -> None:
    """Checks the inputs' shapes and writes the outputs'.

    The model checks too, but does not say which input is wrong.
    """
    for x in inputs:
        is_wrong: Expr = FALSE
        for axis, dim in enumerate(x.spec.shape):
            x.words[1 + axis] = size = x.given[_Field.SHAPE + axis]
            is_wrong |= size < 0 if isinstance(dim, str) else ~equal(size, dim)
        _fail_if(context, is_wrong, Fault.BAD_SHAPE, x.place)
    _pass_on(context, call(abi.SIZES, _first_word(inputs), _first_word(outputs)))
    for y in outputs:
        y.describe()


def _check_apart(context: Pointer, inputs: Sequence[_Tensor], outputs: Sequence[_Tensor], first_place: int) -> None:
    """No output may be written over an input, or over another output."""
    tensors = [*inputs, *outputs]
    starts, ends = local(int64, len(tensors)), local(int64, len(tensors))
    for number, x in enumerate(tensors):
        starts[number], ends[number] = x.words[0], x.words[0] + x.byte_count()
    with loop(len(outputs), start=len(inputs)) as this, loop(this) as other:
        overlap = maximum(starts[this], starts[other]) < minimum(ends[this], ends[other])
        _fail_if(context, overlap, Status.BAD_ARGUMENT, first_place + this)
