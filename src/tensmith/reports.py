"""What timing a model finds: plain data that prints as a table."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensmith.messages import counted


def printable(text: str) -> str:
    """Escapes the control characters that a name from a model could send to a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[str] = ()) -> str:
    """Plain text, one line a row. The columns named in `numbers` are set to the right."""
    from rich.console import Console  # slow to load, and most programs print no table
    from rich.table import Column, Table

    headers = (Column(name, justify="right" if name in numbers else "left") for name in columns)
    grid = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*map(printable, row))
    text = io.StringIO()
    plain = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
    Console(file=text, width=1 << 16, color_system=None, **plain).print(grid)  # type: ignore[arg-type]
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def milliseconds(ms: float) -> str:
    """Enough decimals for three digits to show."""
    return f"{ms:.{2 if ms >= 1 else 3 if ms >= 0.1 else 4}f}"


@dataclass(frozen=True)
class Conditions:
    """What a timing was taken under."""

    target: str
    threads: int
    shapes: Mapping[str, tuple[int, ...]]

    def __str__(self) -> str:
        inputs = (f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in self.shapes.items())
        return printable(", ".join([self.target, counted(self.threads, "thread"), *inputs]))


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The time of `Model.run`, called from Python."""

    median_ms: float
    min_ms: float
    mean_ms: float
    p90_ms: float
    runs: int
    conditions: Conditions

    def __repr__(self) -> str:
        columns = ["median ms", "min ms", "mean ms", "p90 ms", "runs"]
        row = [*map(milliseconds, (self.median_ms, self.min_ms, self.mean_ms, self.p90_ms)), str(self.runs)]
        return f"{self.conditions}\n{table(columns, [row], numbers=columns)}"


@dataclass(frozen=True)
class KernelProfile:
    """Operations are counted for the plain algorithm, so one that needs fewer can pass the peak."""

    name: str
    nodes: tuple[str, ...]
    median_ms: float
    gflops: float | None  # None if the kernel has no count of operations
    share_of_peak: float | None
    config: str
    source: str


@dataclass(frozen=True, repr=False)
class Profile:
    """The kernels in the order that they run. `total_ms` is the sum of their times."""

    kernels: tuple[KernelProfile, ...]
    total_ms: float
    gflops: float
    share_of_peak: float
    peak_gflops: float
    conditions: Conditions

    def __repr__(self) -> str:
        numbers = ["#", "ms", "of total", "GFLOP/s", "of peak"]
        rows = [
            [str(number), k.name, *self._figures(k.median_ms, k.gflops, k.share_of_peak), k.source, k.config]
            for number, k in enumerate(self.kernels)
        ]
        rows.append(["", "total", *self._figures(self.total_ms, self.gflops, self.share_of_peak)])
        body = table(["#", "kernel", *numbers[1:], "source", "config"], rows, numbers)
        return f"{self.conditions}; measured peak {self.peak_gflops:.0f} GFLOP/s\n{body}"

    def _figures(self, ms: float, gflops: float | None, share_of_peak: float | None) -> list[str]:
        rate = [f"{gflops:.1f}", f"{share_of_peak:.0%}"] if gflops else ["", ""]
        return [milliseconds(ms), f"{ms / self.total_ms:.1%}" if self.total_ms else "", *rate]


@dataclass(frozen=True)
class Deviation:
    """One output of a build in reduced precision, against the same in fp32. A figure that means nothing is None."""

    output: str
    largest_error: float | None = None
    relative_error: float | None = None  # the largest error over the largest value
    rms_error: float | None = None  # over the root mean square of the values
    same_argmax: float | None = None  # the share of rows, along the last axis, whose largest value stays in its place
    problem: str | None = None  # why the two cannot be compared


def deviations_table(deviations: Iterable[Deviation]) -> str:
    def row(x: Deviation) -> list[str]:
        errors = ("" if error is None else f"{error:.1e}" for error in (x.largest_error, x.relative_error, x.rms_error))
        return [x.output, *errors, "" if x.same_argmax is None else f"{x.same_argmax:.1%}", x.problem or ""]

    numbers = ["largest error", "of largest value", "relative RMS", "same argmax"]
    return table(["output", *numbers, ""], map(row, deviations), numbers)


@dataclass(frozen=True)
class DeviceStatus:
    """A worker of a cluster."""

    key: str
    address: str
    target: str | None
    threads: int | None
    state: str  # "free", "busy" or "unusable"
    tasks: int  # running and waiting
    problem: str | None  # why it is unusable
