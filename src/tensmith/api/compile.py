"""`compile`, and the checks of its options."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from inspect import signature
from typing import TYPE_CHECKING, Any

from tensmith.api.build_cache import Options, cached_build
from tensmith.errors import InputError
from tensmith.model import Model
from tensmith.target import Target

if TYPE_CHECKING:
    from tensmith.autotune.samples import Samples
    from tensmith.dispatch import Records
    from tensmith.frontends.sources import Source
    from tensmith.graph.shapes import Shapes


def compile(
    model: Source,
    shapes: Shapes | None = None,
    *,
    target: str | Target | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    samples: Samples | None = None,
    tolerance: float | None = None,
    records: Records | None = None,
    bundled: bool = True,
    example_inputs: Any = None,
) -> Model:
    """Compiles a model to native code.

    Args:
        model: The path, bytes or ModelProto of an ONNX model; a PyTorch module, exported program or .pt2 file; a
            Graph; or the name of a model in the zoo.
        shapes: Shapes by input name. A dimension that is not given, or is None, is dynamic in the compiled model.
        target: The machine to generate code for. The default is that of the enclosing `with`, or else the host.
        threads: How many threads one call uses. The default is as many as the process may run.
        precision: "int16", "bf16" or "int8" lets the GEMMs of a float32 model run in that type, where it is faster.
            "mixed" takes each layer's precision from `records` that were tuned to a tolerance.
        samples: Real inputs, which make "int8" more accurate.
        tolerance: For "mixed": of the builds that the tuning found, take the fastest with no larger an error.
        records: A tuning log, or several, whose configs outrank those of the active dispatch context.
        bundled: Whether to use the records for the zoo that come with Tensmith, where no others apply.
        example_inputs: Inputs by position or by name, whose shapes are fixed unless `shapes` says otherwise.
    """
    options: dict[str, Any] = {"target": target, "threads": threads, "records": records, "bundled": bundled}
    samples = list(samples) if isinstance(samples, Iterator) else samples
    options |= {"precision": precision, "samples": samples, "tolerance": tolerance}

    def build(options: Options) -> tuple[Model, None]:
        from tensmith.api.building import build_model

        return build_model(model, **options), None

    return cached_build(model, "Model", {"shapes": shapes, "example_inputs": example_inputs, **options}, build).model


_OPTIONS = tuple(signature(compile).parameters)[1:]


def check_options(options: Iterable[str], taker: str) -> None:
    """For keywords that are passed on to `compile`."""
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InputError(f"{taker} has no option {unknown[0]!r}; it takes those of `compile`: {', '.join(_OPTIONS)}")
