"""The arguments and options that commands share."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import tensmith as ts
from tensmith.cli.output import applying
from tensmith.errors import InputError

if TYPE_CHECKING:
    from tensmith.frontends.sources import Source

ModelName = Annotated[str, Argument(metavar="MODEL", help="An ONNX, .pt2 or .tsm file, or a name from the zoo.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="INPUT=1x3x224x224", help="Fix an input's dynamic dimensions. May be repeated."),
]
SizeOptions = Annotated[
    list[str] | None,
    Option("--size", metavar="DIMENSION=N", help="Measure with a dynamic dimension at N. May be repeated."),
]
TargetName = Annotated[str, Option("--target", metavar="NAME", help="The machine to generate code for.")]
Threads = Annotated[int | None, Option(metavar="N", help="Threads to run on.  [default: all available]")]
Precision = Annotated[str, Option(metavar="NAME", help="fp32, int16, bf16, int8, or mixed from a log.")]
Samples = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="Real inputs to calibrate int8 with, as .npy or .npz. May be repeated."),
]
Tolerance = Annotated[
    float | None, Option(metavar="ERROR", help="For mixed precision, take the log's fastest build within this error.")
]
Records = Annotated[
    list[Path] | None, Option(metavar="FILE", help="A tuning log whose best configs to use. May be repeated.")
]
Bundled = Annotated[bool, Option("--bundled/--no-bundled", help="Use the records for the zoo that come with Tensmith.")]
Seconds = Annotated[float, Option(metavar="SECONDS", help="How long to measure for.")]
Inputs = Annotated[
    list[str] | None,
    Argument(metavar="INPUTS", help="FILE.npy in the order of the model's inputs, NAME=FILE.npy, or FILE.npz."),
]
Json = Annotated[bool, Option("--json", help="Report as JSON.")]


def is_saved(model: str) -> bool:
    return model.endswith(".tsm")


@dataclass(frozen=True)
class Build:
    """The options of every command that takes a model."""

    shape: Shapes = None
    target: TargetName = "host"
    threads: Threads = None
    precision: Precision = "fp32"
    samples: Samples = None
    tolerance: Tolerance = None
    records: Records = None
    bundled: Bundled = True

    def open(self, model: Source, target: str | ts.Target | None = None, explain: bool = False) -> ts.Model:
        """Compiles the model, or loads a saved one. `explain` reports the records that were of no use."""
        target = self.target if target is None else target
        if isinstance(model, str) and is_saved(model):
            from tensmith.model import load  # only now, since it brings NumPy

            self.refuse_for_saved(model)
            return load(model, self.threads, target=target)
        with self.applying_records(explain):
            options: Any = {"threads": self.threads, "precision": self.precision, "samples": read_samples(self.samples)}
            return ts.compile(model, parse_shapes(self.shape), target=target, bundled=self.bundled, **options)

    def applying_records(self, explain: bool) -> AbstractContextManager[None]:
        from tensmith.api.options import records_within

        return applying(records_within(self.records, self.tolerance, self.precision), explain)

    def refuse_for_saved(self, model: str) -> None:
        """Those that would have no effect on it."""
        given = {"--shape": self.shape, "--precision": self.precision != "fp32", "--records": self.records}
        given |= {
            "--samples": self.samples,
            "--tolerance": self.tolerance is not None,
            "--no-bundled": not self.bundled,
        }
        for option, is_given in given.items():
            if is_given:
                raise InputError(f"{model} is compiled already: give {option} to `tensmith compile`")


def with_build(command: Callable[..., None]) -> Callable[..., None]:
    """Offers the fields of `Build` as options, in place of the parameter `build`. A command may replace one."""
    own = inspect.signature(command, eval_str=True).parameters
    shared = {name: x for name, x in inspect.signature(Build, eval_str=True).parameters.items() if name not in own}
    parameters = [x for name in own for x in (shared.values() if name == "build" else [own[name]])]

    def expanded(**given: Any) -> None:
        command(build=Build(**{name: given[name] for name in shared}), **{x: given[x] for x in given.keys() - shared})

    expanded.__name__, expanded.__doc__ = command.__name__, command.__doc__
    expanded.__annotations__ = {x.name: x.annotation for x in parameters}
    expanded.__signature__ = inspect.Signature([x.replace(kind=x.KEYWORD_ONLY) for x in parameters])  # type: ignore[attr-defined]
    return expanded


def read_samples(files: list[str] | None) -> list[Any] | None:
    if not files:
        return None
    from tensmith.cli.arrays import read_files  # which brings NumPy

    return [file.content for file in read_files(files)]


def parse_shapes(arguments: list[str] | None) -> dict[str, tuple[int, ...]]:
    pairs = _pairs(arguments, "--shape", r"(\d{1,18}([x,]\d{1,18})*)?", "input=1x3x224x224")
    return {name: tuple(map(int, re.findall(r"\d+", shape))) for name, shape in pairs.items()}


def parse_sizes(arguments: list[str] | None) -> dict[str, int] | None:
    return {name: int(size) for name, size in _pairs(arguments, "--size", r"\d{1,18}", "batch=8").items()} or None


def _pairs(arguments: list[str] | None, option: str, pattern: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for argument in arguments or []:
        name, _, value = argument.rpartition("=")
        if not name or not re.fullmatch(pattern, value):
            raise InputError(f"{option} {argument!r} is not of the form {option} {example}")
        if pairs.setdefault(name, value) != value:
            raise InputError(f"{option} is given twice for {name!r}")
    return pairs
