"""Trials and verdicts as JSON. docs/tuning.md describes the format, whose released fields never change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tensmith.dispatch.calibration import Calibration
from tensmith.dispatch.json_fields import expect, list_of, number
from tensmith.dispatch.queries import Place
from tensmith.dispatch.records import Accuracy, Machine, Option, Setting, Trial, Verdict
from tensmith.dispatch.renamed import current
from tensmith.dispatch.workload import Choice, Operand, Range, Workload
from tensmith.errors import TargetError
from tensmith.target.costs import costs_of
from tensmith.target.description import FP32
from tensmith.target.measured_costs import CACHES, MeasuredCosts

VERSION = 1
_REDUCED = "reduced-"  # starts the kind of a record of any other precision, so that readers that know none skip it


def to_json(record: Trial | Verdict) -> dict[str, Any]:
    kind, body = ("trial", _from_trial(record)) if isinstance(record, Trial) else ("verdict", _from_verdict(record))
    kind = _REDUCED + kind if "precision" in body["machine"] else kind
    return {"tensmith": VERSION, "kind": kind, **body, "timestamp": record.timestamp}


def _from_trial(trial: Trial) -> dict[str, Any]:
    setting, workload = trial.setting, trial.setting.workload
    operands = [asdict(operand) for operand in workload.operands]
    return {
        "workload": {"op": workload.op, "attributes": dict(workload.attributes), "operands": operands},
        "epilogue": setting.epilogue,
        "sizes": setting.sizes,
        "machine": _from_machine(setting.machine),
        **_from_choice(trial.choice),
        "default": trial.is_default,
        "seconds": trial.costs,
        "relative": trial.relative,
        "error": trial.error,
        "message": trial.message,
    }


def _from_verdict(verdict: Verdict) -> dict[str, Any]:
    return {
        "graph": verdict.graph,
        "sizes": [dict(sizes) for sizes in verdict.sizes],
        "machine": _from_machine(verdict.machine),
        "untuned_seconds": verdict.untuned_seconds,
        "tuned_seconds": verdict.tuned_seconds,
        "choices": _from_choices(verdict.choices),
        **({"noise": verdict.noise} if verdict.noise else {}),
        **({"calibration": asdict(verdict.measured_costs)} if verdict.measured_costs else {}),
        **({"calibrated": True} if verdict.uses_measured_costs else {}),
        **({"model": verdict.model} if verdict.model else {}),
        **({"structure": [_from_entry(*entry) for entry in verdict.structure.items()]} if verdict.structure else {}),
        **({"accuracy": asdict(verdict.accuracy)} if verdict.accuracy else {}),
        **({"options": list(map(_from_option, verdict.options))} if verdict.options else {}),
        **({"quantized_weights": verdict.calibration.digest} if verdict.calibration else {}),
        **({"weights": verdict.weights} if verdict.weights else {}),
        **({"workloads": sorted(verdict.workloads)} if verdict.workloads else {}),
    }


def _from_choices(choices: Mapping[Place, Choice]) -> list[dict[str, Any]]:
    return [{"node": place.node, **_from_entry(place, choice)} for place, choice in choices.items()]


def _from_option(option: Option) -> dict[str, Any]:
    return vars(option) | {"choices": _from_choices(option.choices)}


def _from_entry(place: Place, choice: Choice) -> dict[str, Any]:
    where = {"workload": place.workload, "origin": place.origin, "occurrence": place.occurrence}
    return {"op": place.op, **(where if place.workload else {}), **_from_choice(choice)}


def _from_machine(machine: Machine) -> dict[str, Any]:
    return {name: value for name, value in asdict(machine).items() if (name, value) != ("precision", FP32)}


def _from_choice(choice: Choice) -> dict[str, Any]:
    layout = {"layout": choice.layout} if choice.layout else {}
    ranges = [{"first": x.first, "last": x.last, **_from_choice(x.choice)} for x in choice.ranges]
    by_size = {"ranges": ranges} if ranges else {}
    return {"implementation": choice.implementation, "config": dict(choice.config), **layout, **by_size}


def from_json(data: dict[str, Any], log: Path) -> Trial | Verdict:
    """Raises KeyError or ValueError for what is not a record. Fields that later versions add are ignored."""
    if expect(int, data["tensmith"]) != VERSION:
        raise ValueError(f"it is in version {data['tensmith']!r} of the format, which needs a newer Tensmith")
    if (kind := expect(str, data["kind"]).removeprefix(_REDUCED)) not in ("trial", "verdict"):
        raise ValueError(f"a record of kind {data['kind']!r} needs a newer Tensmith")
    if kind == "trial":
        return _trial(data, log.name)
    digest = expect(str, data.get("quantized_weights", ""))
    calibration = Calibration(digest, folder=log.resolve().parent) if digest else None
    options = tuple(_option(x, log.name) for x in list_of(dict, data.get("options", [])))
    return replace(_verdict(data, log.name), options=options, calibration=calibration)


def _trial(data: dict[str, Any], source: str) -> Trial:
    sizes = tuple(list_of(int, shape) for shape in list_of(list, data["sizes"]))
    return Trial(
        Setting(_workload(expect(dict, data["workload"])), list_of(str, data["epilogue"]), sizes, _machine(data)),
        _choice(data, source),
        expect(bool, data["default"]),
        tuple(map(number, expect(list, data["seconds"]))),
        None if data["relative"] is None else number(data["relative"]),
        None if data["error"] is None else expect(str, data["error"]),
        expect(str, data["message"]),
        number(data["timestamp"]),
    )


def _verdict(data: dict[str, Any], source: str) -> Verdict:
    choices, structure = _entries(data["choices"], source), _entries(data.get("structure", []), source)
    sizes = tuple({name: expect(int, size) for name, size in x.items()} for x in list_of(dict, data["sizes"]))
    untuned, tuned, timestamp = (number(data[name]) for name in ("untuned_seconds", "tuned_seconds", "timestamp"))
    accuracy = _accuracy(expect(dict, data["accuracy"])) if "accuracy" in data else None
    graph, weights = expect(str, data["graph"]), expect(str, data.get("weights", ""))
    workloads = frozenset(list_of(str, data.get("workloads", [])))
    machine, model = _machine(data), expect(str, data.get("model", ""))
    measured_costs = _measured_costs(expect(dict, data["calibration"]), machine) if "calibration" in data else None
    uses_measured_costs = expect(bool, data.get("calibrated", False)) and measured_costs is not None
    return Verdict(
        graph, machine, choices, sizes, untuned, tuned, timestamp, accuracy, weights, workloads, model, structure,
        noise=number(data.get("noise", 0)), measured_costs=measured_costs, uses_measured_costs=uses_measured_costs,
    )  # fmt: skip


def _measured_costs(data: dict[str, Any], machine: Machine) -> MeasuredCosts:
    l1, l2, l3 = sizes = [expect(int, data[name]) for name in CACHES]
    if min(sizes) < 1024:
        raise ValueError("a cache has at least 1024 bytes")
    try:
        costs = costs_of(machine.cpu).for_vectors(machine.vector_bytes).updated(expect(dict, data["costs"]))
    except TargetError as error:
        raise ValueError(str(error)) from None
    return MeasuredCosts(l1, l2, l3, costs)


def _entries(data: object, source: str) -> dict[Place, Choice]:
    return {_place(entry, number): _choice(entry, source) for number, entry in enumerate(list_of(dict, data))}


def _place(data: dict[str, Any], number: int) -> Place:
    op = expect(str, data["op"])
    if "workload" not in data:  # its number only keeps it apart from the verdict's other places
        return Place(op, "", 0, number, list_of(int, data["node"]))
    origin, occurrence = expect(int, data["origin"]), expect(int, data["occurrence"])
    return Place(op, expect(str, data["workload"]), origin, occurrence, list_of(int, data.get("node", [])))


def _accuracy(data: dict[str, Any]) -> Accuracy:
    held_out = None if data["held_out_error"] is None else number(data["held_out_error"])
    metric, count = expect(str, data.get("metric", "max")), expect(int, data.get("held_out", 0))
    return Accuracy(number(data["tolerance"]), number(data["error"]), held_out, metric, count)


def _option(data: dict[str, Any], source: str) -> Option:
    ratio, error, held_out_error = (number(data[name]) for name in ("ratio", "error", "held_out_error"))
    return Option(ratio, error, held_out_error, _entries(data["choices"], source))


def _workload(data: dict[str, Any]) -> Workload:
    attributes = tuple((name, expect(str, value)) for name, value in expect(dict, data["attributes"]).items())
    return Workload(expect(str, data["op"]), attributes, tuple(map(_operand, list_of(dict, data["operands"]))))


def _operand(data: dict[str, Any]) -> Operand:
    shape = tuple(None if size is None else expect(int, size) for size in expect(list, data["shape"]))
    return Operand(expect(str, data["dtype"]), shape, expect(bool, data["constant"]))


def _machine(record: dict[str, Any]) -> Machine:
    data = expect(dict, record["machine"])
    if expect(int, data["threads"]) < 1:
        raise ValueError("a machine has at least one thread")
    cpu, architecture = expect(str, data["cpu"]), expect(str, data["architecture"])
    precision = expect(str, data["precision"]) if record["kind"].startswith(_REDUCED) else FP32
    return Machine(cpu, architecture, expect(int, data["vector_bytes"]), data["threads"], precision)


def _choice(data: dict[str, Any], source: str) -> Choice:
    config = {knob: x if type(x) in (bool, str) else expect(int, x) for knob, x in expect(dict, data["config"]).items()}
    layout, ranges = expect(str, data.get("layout", "")), list_of(dict, data.get("ranges", []))
    name = expect(str, data["implementation"])
    return current(Choice(name, config, source, layout, tuple(_range(x, source) for x in ranges)))


def _range(data: dict[str, Any], source: str) -> Range:
    last = None if data["last"] is None else expect(int, data["last"])
    return Range(expect(int, data["first"]), last, _choice(data, source))
