"""What a tuning run measured of its machine, in a form that noise does not change from one run to the next."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from tensmith.target.costs import Costs
from tensmith.target.description import Target

CACHES = ("l1", "l2", "l3")
WHILE_BUSY = "since the machine was busy"  # ends the source of costs that are measured only in part

# A listed value stays if a measurement is within this factor of it. A core's rates repeat to a percent. Those of memory
# vary with the neighbors' load, and those of threads with the cores that the system happens to give them.
_LEEWAY = {
    **dict.fromkeys(("multipliers", "adders", "dot_speed", "loads", "stores", "shuffles", "fma_latency"), 1.2),
    **dict.fromkeys(("l2_bytes", "l3_bytes", "memory_bytes"), 1.6),
    **dict.fromkeys(("l1", "l2", "task_cycles"), 2.1),
    **dict.fromkeys(("shared_memory_bytes", "sharing_bytes"), 3.0),
    "launch_cycles": 5.0,
}
# These have another limit below the measurement. A row may hold the rate that a kernel gets beside its arithmetic,
# where a probe does nothing else. And a cache may seem smaller than it is, but hardly larger.
_LEAST_SHARE = {"shuffles": 0.35, "l2_bytes": 0.35, "l1": 0.8, "l2": 0.6}
_FEWEST_ADDERS = 0.3  # fewer cannot be told from none


@dataclass(frozen=True)
class MeasuredCosts:
    """All of a target that decides its defaults, and that its instruction set leaves open."""

    l1: int
    l2: int
    l3: int
    costs: Costs

    @classmethod
    def of(cls, target: Target) -> MeasuredCosts:
        return cls(target.l1, target.l2, target.l3, target.costs)

    def applied_to(self, target: Target) -> Target:
        return replace(target, l1=self.l1, l2=self.l2, l3=self.l3, costs=self.costs)

    @property
    def is_partial(self) -> bool:
        return self.costs.source.endswith(WHILE_BUSY)

    @property
    def numbers(self) -> dict[str, float]:
        costs = {name: value for name, value in vars(self.costs).items() if not isinstance(value, str)}
        return {name: getattr(self, name) for name in CACHES} | costs

    def __str__(self) -> str:
        return ", ".join(f"{name} {_text(name, value)}" for name, value in self.numbers.items() if name in _LEEWAY)


def _text(name: str, value: float) -> str:
    return f"{value / 1024:g}K" if name in CACHES else f"{value:g}"


def settled(name: str, measured: Sequence[float], listed: Sequence[float]) -> float:
    """The first of the listed values that agrees with these measurements, or else their median, rounded.

    Measurements that scatter agree with more, so a busy machine leaves the listed value alone.
    """
    least = _FEWEST_ADDERS if name == "adders" else 0
    low = max(min(measured), least) * _LEAST_SHARE.get(name, 1 / _LEEWAY[name])
    high = max(*measured, least) * _LEEWAY[name]
    for value in listed:
        if low <= max(value, least) <= high:
            return value
    middle = median(measured)
    return 0 if middle <= least else middle if name == "fma_latency" else _rounded(middle)


def _rounded(value: float) -> float:
    """To a power of two, or one and a half times one."""
    power = 2.0 ** math.floor(math.log2(value))
    return min((power, 1.5 * power, 2 * power), key=lambda step: abs(math.log(step / value)))


def settled_costs(measured: Sequence[Costs], listed: Sequence[Costs]) -> Costs:
    """What no probe measures is as the first listed row has it."""
    found: dict[str, float] = {}
    for name in _LEEWAY.keys() - CACHES:
        value = settled(name, [getattr(x, name) for x in measured], [getattr(x, name) for x in listed])
        found[name] = round(value) if name.endswith(("_cycles", "_latency")) else value
    return replace(listed[0].updated(found), source=measured[0].source)
