"""`compile` and `tune`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import replace
from inspect import signature
from typing import TYPE_CHECKING, Any

from tensmith import compiler, sources
from tensmith.dispatch import Records, apply_history_best, bundled_records
from tensmith.dispatch.records import FP32, MIXED
from tensmith.errors import InputError, OpenInputError, TargetError
from tensmith.graph import Graph
from tensmith.graph.collecting import free_graphs, seldom_collecting
from tensmith.graph.shapes import Shapes
from tensmith.limits import explaining_limits
from tensmith.model import Model, Sizes
from tensmith.runtime.executable import Feeds, check_threads
from tensmith.runtime.files import File
from tensmith.target import Target, get_target

if TYPE_CHECKING:
    from tensmith.autotune.results import Progress, TunedModel
    from tensmith.autotune.samples import Samples
    from tensmith.sources import Source

_NARROW = ("int16", "bf16")  # the most accurate first
PRECISIONS = (FP32, *_NARROW, MIXED)


@explaining_limits("compile the model")
def compile(
    model: Source,
    shapes: Shapes | None = None,
    *,
    target: str | Target | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    records: Records | None = None,
    bundled: bool = True,
    example_inputs: Any = None,
) -> Model:
    """Compiles a model to native code.

    Args:
        model: The path, bytes or ModelProto of an ONNX model; a PyTorch module, exported program or .pt2 file; a
            Graph; or the name of a model in the zoo.
        shapes: Shapes by input name. A dimension that is not given, or is None, stays open in the compiled model.
        target: The machine to generate code for. The default is that of the enclosing `with`, or else the host.
        threads: How many threads one call uses. The default is as many as the process may run.
        precision: "int16" or "bf16" lets the products of a float32 model run in 16 bits, where that is faster.
        records: A tuning log, or several, whose configs outrank those of the active dispatch context.
        bundled: Whether to use the records for the zoo that come with Tensmith, where no others apply.
        example_inputs: Inputs by position or by name, whose shapes are fixed unless `shapes` says otherwise.
    """
    machine = checked_target(target, threads, precision)
    model, shapes = sources.with_shapes(model, shapes, example_inputs)
    with bundled_records(bundled), nullcontext() if records is None else apply_history_best(records):
        dispatch = copy_context()  # a model that is built only when it runs still gets the configs in force now

    @explaining_limits("compile the model")  # perhaps long after this call
    def build(graph: Graph) -> Model:
        return Model(dispatch.copy().run(compiler.compile_graph, graph, machine), threads)

    with seldom_collecting():
        if isinstance(model, Graph) or not sources.is_onnx(model):
            compiled = build(sources.load_graph(model, shapes))
        else:
            from tensmith.specialize import compile_onnx  # loads onnx, which is slow

            compiled = compile_onnx(model, shapes, build, machine, threads)
    if type(compiled) is Model:  # any other has built nothing yet
        free_graphs(compiled.artifact.weights.size)
    return compiled


@explaining_limits("tune the model")
def tune(
    model: Source,
    budget: float = 120,
    log: File | None = None,
    *,
    sizes: Sizes | Sequence[Sizes] | None = None,
    inputs: Feeds | None = None,
    tolerance: float | None = None,
    samples: Samples | None = None,
    progress: Callable[[Progress], object] | None = None,
    report: File | None = None,
    cluster: Any = None,
    key: str | None = None,
    shapes: Shapes | None = None,
    target: str | Target | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    records: Records | None = None,
    bundled: bool = True,
    example_inputs: Any = None,
) -> TunedModel:
    """Measures candidate kernels, and compiles the model with the fastest. The other options are those of `compile`.

    Args:
        budget: Seconds for all of it.
        log: A file to resume from and append to. Give it to `compile` as `records` to get the same model again.
        sizes: Where to measure open dimensions: their sizes by name, or several such dicts.
        inputs: Inputs by name to time the model with, where made-up ones will not do. They replace `sizes`.
        tolerance: Lets each layer's products be narrower, as long as the outputs on `samples` keep within this part of
            their largest value in fp32. To get that model again, compile with the log and `precision="mixed"`.
        samples: A list of real inputs. Half of them are held out of the search, to check its result on.
        progress: Called now and then with how far the tuning has come.
        report: An HTML file to describe the run in.
        cluster: The address of a Dask scheduler, or a Client, whose devices do the measuring.
        key: Which of those devices.
    """
    started = time.monotonic()
    from tensmith.autotune import tune_graph  # compiling does without it
    from tensmith.autotune.measure import option_for
    from tensmith.autotune.report import check_report, write_report
    from tensmith.autotune.results import TunedModel

    if report is not None:
        check_report(report)
    option = option_for(budget, cluster, key)
    machine = checked_target(option.runner.target(target), threads, precision)
    if tolerance is not None and precision != MIXED:
        machine = replace(machine, precisions=(FP32, *(machine.precisions or _NARROW)))
    try:
        graph = sources.graph_of(model, shapes, example_inputs)
    except OpenInputError as error:
        raise error.refusing("a model that is compiled anew for its inputs cannot be tuned") from None
    tuning = tune_graph(
        graph,
        machine,
        budget=budget,
        log=log,
        records=records,
        bundled=bundled,
        sizes=sizes,
        inputs=inputs,
        tolerance=tolerance,
        samples=samples,
        progress=progress,
        measure_option=option,
        started=started,
    )
    if report is not None:
        write_report(tuning, report)
    return TunedModel(tuning)


_OPTIONS = tuple(signature(compile).parameters)[1:]


def check_options(options: Iterable[str], taker: str) -> None:
    """For keywords that are passed on to `compile`."""
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InputError(f"{taker} has no option {unknown[0]!r}; it takes those of `compile`: {', '.join(_OPTIONS)}")


def checked_target(target: str | Target | None, threads: int | None, precision: str) -> Target:
    """The target, with defaults to be chosen for this many threads."""
    if precision not in PRECISIONS:
        raise InputError(f"there is no precision {precision!r}; the choices are {', '.join(PRECISIONS)}")
    machine = get_target(target, None if threads is None else check_threads(threads))
    if precision == "bf16" and not (machine.gpu or machine.narrow_dot(precision)):
        raise TargetError(f"precision 'bf16' needs AVX-512 BF16, which {machine.name} lacks; use 'int16' or 'fp32'")
    precisions = {FP32: (), MIXED: (FP32, *_NARROW)}.get(precision, (precision,))
    return replace(machine, precisions=precisions)  # a narrow model's own target does not pass its precision on
