"""A run of neighbouring outputs in registers, which share the inputs that they load as a window slides over them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product

from tensmith import sym
from tensmith.compute.regions import Cut, Span
from tensmith.compute.tensor import Combine, flatten, identity
from tensmith.dtypes import DType
from tensmith.kernels.long_sums import LongSums
from tensmith.loops import expr as e
from tensmith.loops.builder import Register, cases, loop
from tensmith.loops.expr import Expr
from tensmith.ops.views import replaced
from tensmith.ops.windows import Window
from tensmith.sym import Dim, Shape

UNROLLED_TAPS = 9  # with more, only the axis of the run is unrolled
WIDEST = 32  # the most taps along that axis


def runs(span: Span, most: int) -> Iterator[tuple[Dim, int]]:
    """(first output, how many): even runs if the span's length is known, else whole ones and then singles."""
    lengths = sym.possible_values(span.size)
    if lengths and len(lengths) <= 2:
        with loop(Cut(most).count(span)) as number:
            run = Cut(most).piece(span, number)
            yield from ((run.start, count) for count in cases(run.size, range(1, most + 1)))
        return
    with loop(span.size // most) as number:
        yield span.start + number * most, most
    with loop(span.size % most, span.stop - span.size % most) as position:
        yield position, 1


def start_totals(count: int, dtype: DType, lanes: int, combine: Combine = "add") -> list[Register]:
    return [Register(e.const(identity(combine, dtype), dtype, lanes)) for _ in range(count)]


@dataclass(frozen=True)
class Run:
    """The outputs from `first` onwards along spatial axis `axis`, one for each of `totals`."""

    window: Window
    axis: int
    first: Sequence[Dim]
    totals: Sequence[Register]

    def convolve(self, load: Callable[[Shape], Expr], weight: Callable[[Dim], Expr], unroll: bool = True) -> None:
        """`load` takes a position in the input, and `weight` the number of a tap."""
        size = self.window.size
        lines = replaced(size, self.axis, 1)
        long_sums = LongSums(self.totals, self.window.taps // size[self.axis], size[self.axis])
        for line in self._lines(unroll and self.window.taps <= UNROLLED_TAPS):
            weights = [weight(flatten(replaced(line, self.axis, k), size)) for k in range(size[self.axis])]
            with long_sums.round(flatten(line, lines)):
                for offset, users in self._users():
                    value = load(self._position(line, offset))
                    for total, k in users:
                        before = total.get()
                        is_float = before.dtype.is_float
                        total.set(e.fma(value, weights[k], before) if is_float else value * weights[k] + before)
        long_sums.finish()

    def pool(self, load: Callable[[Shape], Expr], combine: Combine) -> None:
        """Taps across the run are combined first, since overlapping windows share that result."""
        across = self.window.taps // self.window.size[self.axis]
        unrolled = across * len(self._users()) <= UNROLLED_TAPS * WIDEST
        for lines in [list(self._lines(True))] if unrolled else ([line] for line in self._lines(False)):
            for offset, users in self._users():
                value = reduce(partial(e.apply, combine), (load(self._position(line, offset)) for line in lines))
                for total, _ in users:
                    total.set(e.apply(combine, total.get(), value))

    def _lines(self, unroll: bool) -> Iterator[Shape]:
        """The first tap of each line of the window that lies along the run."""
        counts = [1 if axis == self.axis else size for axis, size in enumerate(self.window.size)]
        if unroll:
            yield from product(*map(range, counts))
            return
        with ExitStack() as loops:
            yield tuple(loops.enter_context(loop(count)) for count in counts)

    def _users(self) -> list[tuple[int, list[tuple[Register, int]]]]:
        """For each input of a line, by its offset: the outputs that it goes to, and at which of their taps."""
        window, users = self.window, dict[int, list[tuple[Register, int]]]()
        for (i, total), k in product(enumerate(self.totals), range(window.size[self.axis])):
            users.setdefault(i * window.strides[self.axis] + k * window.dilations[self.axis], []).append((total, k))
        return sorted(users.items())

    def _position(self, line: Shape, offset: int) -> Shape:
        position = self.window.position(self.first, line)
        return replaced(position, self.axis, position[self.axis] + offset)
