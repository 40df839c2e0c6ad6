"""`tune`."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensmith.api.options import LOWER, checked_target
from tensmith.dispatch import Records
from tensmith.errors import OpenInputError
from tensmith.frontends import sources, zoo
from tensmith.graph.shapes import Shapes
from tensmith.limits import explaining_limits
from tensmith.model import NamedSizes
from tensmith.runtime.executable import Feeds
from tensmith.runtime.files import File
from tensmith.target import Target
from tensmith.target.description import FP32, MIXED

if TYPE_CHECKING:
    from tensmith.autotune.metrics import Distance
    from tensmith.autotune.results import Progress, TunedModel
    from tensmith.autotune.samples import Samples
    from tensmith.frontends.sources import Source


@explaining_limits("tune the model")
def tune(
    model: Source,
    budget: float = 120,
    log: File | None = None,
    *,
    sizes: NamedSizes | Sequence[NamedSizes] | None = None,
    inputs: Feeds | Sequence[Feeds] | None = None,
    tolerance: float | None = None,
    metric: str | Distance = "max",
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
        sizes: Where to measure dynamic dimensions: their sizes by name, or several such dicts.
        inputs: Inputs by name to time the model with, or a list of such dicts. They replace `sizes`.
        tolerance: Lets each layer's GEMM run in fewer bits, as long as the error on `samples` is no larger than this.
            To get that model again, compile with the log and `precision="mixed"`.
        metric: What the error is: "max", "l2", "cosine", "top1", or a function of an output and the same in fp32.
        samples: A list of real inputs. A quarter of them are held out, to report the error on.
        progress: Called now and then with how far the tuning has come.
        report: An HTML file to describe the run in.
        cluster: The address of a Dask scheduler, or a Client, whose devices do the measuring.
        key: Which of those devices.
    """
    started = time.monotonic()
    from tensmith.autotune import tune_graph  # only now, so that importing the tuner counts against the budget
    from tensmith.autotune.measure import option_for
    from tensmith.autotune.report import check_report, write_report
    from tensmith.autotune.results import TunedModel

    if report is not None:
        check_report(report)
    option = option_for(budget, cluster, key)
    machine = checked_target(option.runner.target(target), threads, precision)
    if tolerance is not None and precision != MIXED:
        machine = replace(machine, precisions=(FP32, *(machine.precisions or LOWER)))
    try:
        graph = sources.graph_of(model, shapes, example_inputs)
    except OpenInputError as error:
        raise error.refusing("a model that is compiled anew for its inputs cannot be tuned") from None
    if tolerance is not None and samples is None and sources.is_in_zoo(model):
        samples = zoo.samples(graph)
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
        metric=metric,
        samples=samples,
        progress=progress,
        measure_option=option,
        started=started,
    )
    if report is not None:
        write_report(tuning, report)
    return TunedModel(tuning)
