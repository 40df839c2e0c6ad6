"""The commands that compile a model and run it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import tensmith as ts
from tensmith.bench.reports import Deviation, deviations_table
from tensmith.cli import options
from tensmith.cli.devices import Cluster, Key
from tensmith.cli.output import report, specs_data, specs_table
from tensmith.errors import InputError

if TYPE_CHECKING:
    from tensmith.bench.device import Device
    from tensmith.runtime.executable import Feeds

Output = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="A .npz file to write, or .npy for a single output.")
]
Check = Annotated[bool, Option("--check", help="Also report how far the outputs are from those of an fp32 build.")]


@options.with_build
def run(
    model: options.ModelName,
    inputs: options.Inputs = None,
    output: Output = None,
    *,
    build: options.Build,
    as_json: options.Json = False,
) -> None:
    """Run a model on arrays from files."""
    from tensmith.cli import arrays

    files = arrays.read_files(inputs or [])
    compiled = build.open(model)
    if output:
        arrays.check_destination(output, len(compiled.outputs), [Path(model), *(file.path for file in files)])
    results = list(zip(compiled.outputs, compiled.run(arrays.feeds_from(files, compiled.inputs)), strict=True))
    if output:
        arrays.write_outputs(output, {spec.name: y for spec, y in results})
    specs = [replace(spec, shape=y.shape) for spec, y in results]
    report(as_json, {"outputs": specs_data(specs)}, specs_table("output", specs))


@options.with_build
def bench(
    model: options.ModelName,
    inputs: options.Inputs = None,
    size: options.SizeOptions = None,
    seconds: options.Seconds = 1.0,
    check: Check = False,
    *,
    build: options.Build,
    cluster: Cluster = None,
    key: Key = None,
    as_json: options.Json = False,
) -> None:
    """Time a model.

    Without INPUTS, it makes some up.
    """
    from tensmith.cli import arrays

    if check and (build.precision == "fp32" or options.is_saved(model)):
        raise InputError("--check compares two builds: give it the model's source, and a --precision other than fp32")
    files, sizes = arrays.read_files(inputs or []), options.parse_sizes(size)
    with _device(cluster, key) as device:
        compiled = _open(device, model, build)
        given = arrays.feeds_from(files, compiled.inputs) if files else None
        result = device.call(methodcaller("benchmark", given, sizes=sizes, seconds=seconds), compiled)
        if not check:
            report(as_json, result, str(result))
            return
        feeds = device.call(methodcaller("timing_inputs", given, sizes), compiled)
        exact = _open(
            device, model, replace(build, precision="fp32", samples=None, tolerance=None, records=None, bundled=False)
        )
        found = _deviations(device, compiled, exact, feeds)
    heading = f"{build.precision} against fp32, on {'these' if files else 'made-up'} inputs"
    report(as_json, {**vars(result), "check": found}, f"{result}\n\n{heading}\n{deviations_table(found)}")


@options.with_build
def profile(
    model: options.ModelName,
    inputs: options.Inputs = None,
    size: options.SizeOptions = None,
    seconds: options.Seconds = 1.0,
    *,
    build: options.Build,
    cluster: Cluster = None,
    key: Key = None,
    as_json: options.Json = False,
) -> None:
    """Time each kernel against the machine's peak.

    Without INPUTS, it makes some up.
    """
    from tensmith.cli import arrays

    files, sizes = arrays.read_files(inputs or []), options.parse_sizes(size)
    with _device(cluster, key) as device:
        compiled = _open(device, model, build, explain=True)
        feeds = arrays.feeds_from(files, compiled.inputs) if files else None
        peak = device.peak(ts.get_target(compiled.target, compiled.threads))
        result = device.call(methodcaller("profile", feeds, sizes=sizes, seconds=seconds, peak=peak), compiled)
    report(as_json, result, str(result))


def _device(cluster: str | None, key: str | None) -> AbstractContextManager[Device]:
    from tensmith.bench.device import HERE

    if cluster is None and key is None:
        return nullcontext(HERE)
    from tensmith.cluster.remote import open_device

    return open_device(cluster, key)


def _open(device: Device, model: str, build: options.Build, explain: bool = False) -> ts.Model:
    """As `Build.open`, where the host and its threads are the device's."""
    from tensmith.bench.device import HERE

    if device is HERE:
        return build.open(model, explain=explain)
    device.check(machine := ts.get_target(device.target(build.target), build.threads))
    opened = replace(build, threads=machine.cores).open(model, machine, explain)
    return ts.Model(opened.artifact, opened.threads)  # without the builds for other machines, or a way to make more


def _deviations(device: Device, reduced: ts.Model, full: ts.Model, feeds: Feeds) -> list[Deviation]:
    from tensmith.cli.checking import deviation

    got, expected = (device.call(methodcaller("run", feeds), model) for model in (reduced, full))
    return list(map(deviation, (spec.name for spec in full.outputs), got, expected))
