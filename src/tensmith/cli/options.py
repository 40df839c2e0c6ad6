"""The arguments and options that commands share."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import tensmith as ts
from tensmith.cli.output import applying
from tensmith.errors import InputError

if TYPE_CHECKING:
    from tensmith.sources import Source

ModelName = Annotated[str, Argument(metavar="MODEL", help="An ONNX, .pt2 or .tsm file, or a name from the zoo.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="INPUT=1x3x224x224", help="Fix an input's open dimensions. May be repeated."),
]
Sizes = Annotated[
    list[str] | None,
    Option("--size", metavar="DIMENSION=N", help="Measure with a dimension that stays open at N. May be repeated."),
]
TargetName = Annotated[str, Option("--target", metavar="NAME", help="The machine to generate code for.")]
Threads = Annotated[int | None, Option(metavar="N", help="Threads to run on.  [default: all available]")]
Precision = Annotated[str, Option(metavar="NAME", help="fp32, int16, bf16, or mixed from a log.")]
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


def open_model(
    model: Source,
    shape: list[str] | None,
    target: str | ts.Target,
    threads: int | None,
    precision: str,
    records: list[Path] | None,
    bundled: bool,
    explain: bool = False,
) -> ts.Model:
    """Compiles the model, or loads a saved one. `explain` reports the records that were of no use."""
    if not isinstance(model, str) or not is_saved(model):
        with applying(records, explain):
            shapes = parse_shapes(shape)
            return ts.compile(model, shapes, target=target, threads=threads, precision=precision, bundled=bundled)
    refuse_build_options(model, shape, precision, records, bundled)
    return ts.load(model, threads, target=target)


def refuse_build_options(
    model: str, shape: list[str] | None, precision: str, records: list[Path] | None, bundled: bool
) -> None:
    """For a saved model, on which they would have no effect."""
    given = {"--shape": shape, "--precision": precision != "fp32", "--records": records, "--no-bundled": not bundled}
    for option, is_given in given.items():
        if is_given:
            raise InputError(f"{model} is compiled already: give {option} to `tensmith compile`")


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
