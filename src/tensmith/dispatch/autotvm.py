"""Records from AutoTVM's logs, versions 0.1 and 0.2. They describe other kernels: only their workloads are of use."""

from __future__ import annotations

import json
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from tensmith.dispatch.json_fields import expect, list_of, number

_ERRORS = [None, "invalid", "build", "build", "run", "wrong", "timeout", "timeout"]


@dataclass(frozen=True)
class AutoTVMWorkload:
    name: str
    tensors: tuple[tuple[tuple[int, ...], str], ...]  # shapes and types
    arguments: tuple[Any, ...]  # the rest

    def __str__(self) -> str:
        tensors = (f"{dtype}[{'x'.join(map(str, shape))}]" for shape, dtype in self.tensors)
        return f"{self.name}({', '.join([*tensors, *map(str, self.arguments)])})"


@dataclass(frozen=True)
class AutoTVMRecord:
    target: str
    workload: AutoTVMWorkload
    config: str
    costs: tuple[float, ...]
    error: str | None
    line: str = field(repr=False)  # as it was read, to be written again unchanged

    @property
    def seconds(self) -> float:
        return statistics.fmean(self.costs) if self.costs and not self.error else math.inf


def is_autotvm(data: dict[str, Any]) -> bool:
    return {"i", "r"} <= data.keys() or {"input", "result"} <= data.keys()


def from_json(data: dict[str, Any]) -> AutoTVMRecord:
    """Raises KeyError or ValueError for what is not a record."""
    if "i" in data:  # the order of a task's arguments varies between files, and that of its workload does not
        target, _, _, _, described, config = expect(list, data["i"])
        name, *arguments = expect(list, described)
        tensors = [(x[:-1], x[-1]) for x in arguments if _is_described_tensor(x)]
        rest = [x for x in arguments if not _is_described_tensor(x)]
        entities, result = expect(dict, config)["e"], data["r"]
    else:
        target, name, arguments, _ = expect(list, data["input"])
        tensors = [(x[1], x[2]) for x in expect(list, arguments) if _is_tagged_tensor(x)]
        rest = [x for x in arguments if not _is_tagged_tensor(x)]
        entities, result = expect(dict, data["config"])["entity"], data["result"]
    costs, code, *_ = expect(list, result)
    shapes = tuple((list_of(int, shape), expect(str, dtype)) for shape, dtype in tensors)
    return AutoTVMRecord(
        expect(str, target),
        AutoTVMWorkload(expect(str, name), shapes, _frozen(rest)),
        " ".join(f"{knob}={json.dumps(value).replace(' ', '')}" for knob, _, value in list_of(list, entities)),
        tuple(map(number, expect(list, costs))),
        _ERRORS[code] if 0 <= expect(int, code) < len(_ERRORS) else "unknown",
        json.dumps(data),
    )


def _is_described_tensor(x: object) -> bool:
    return isinstance(x, list) and len(x) > 1 and isinstance(x[-1], str)


def _is_tagged_tensor(x: object) -> bool:
    return isinstance(x, list) and len(x) == 3 and x[0] == "TENSOR"


def _frozen(x: Any) -> Any:
    return tuple(map(_frozen, x)) if isinstance(x, list) else json.dumps(x) if isinstance(x, dict) else x
