"""Measures a CPU's costs by timing the loops of `codegen.cost_probes`. It needs no compiler, so a device can do it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

import numpy as np

from tensmith.dtypes import Array, float32, int64
from tensmith.runtime.artifact import Artifact, TensorSpec
from tensmith.runtime.executable import Executable
from tensmith.runtime.memory import allocate_weights
from tensmith.sym import ceil_div
from tensmith.target import CACHE_LINE, Costs, available_cores
from tensmith.target.measured_costs import WHILE_BUSY, MeasuredCosts, settled, settled_costs

_OPERATIONS = 200_000  # in a probe that only computes: some tens of µs, so that most timings escape interrupts
_LAUNCHES = 20
_LAUNCH_STEPS = 400  # in a task that is long enough for a worker to arrive before the caller takes its share back
_TASKS_PER_CORE = 1000
_LONGEST_STREAM = 512 << 20
_L1_BYTES = 1 << 16  # more than any probe that only computes touches
_REPEATS = 8  # in a turn, of which the first warm the caches and wake the workers
# These have a limit that a quiet core reaches, so their best time counts. The others vary by themselves, and a kernel
# gets their median.
_HARD_LIMITS = ("clock", "multipliers", "latency", "dots", "loads", "stores", "shuffles", "l2_bytes")
_PLAIN_RATES = ("multipliers", "loads", "stores", "shuffles", "l2_bytes", "l3_bytes", "memory_bytes")
_SITTINGS = 3  # how far they differ shows the noise
_BUSY = 0.85  # a process that gets a smaller share of its cores has to compete for them
_SPINNING_TASKS, _SPINNING_STEPS = 200, 30_000  # for each thread: about 30 ms, which is several of the system's slices
_OF_IDLE_MACHINE = ("l3_bytes", "memory_bytes", "shared_memory_bytes", "sharing_bytes", "launch_cycles", "task_cycles")
_WORKING_SETS = tuple(halves << power for power in range(12, 23) for halves in (2, 3))  # from 8 KiB to 12 MiB
_CHASED = 20_000  # loads, at least
_NEXT_LEVEL = 2.3  # a load that takes this many times as long has missed the cache; missing the TLB costs less


class Request(NamedTuple):
    """One timing: some launches of one probe."""

    probe: int
    steps: int  # of each task
    launches: int = 1
    tasks: int = 1
    stride: int = 0  # bytes from one task's memory to the next's


INPUTS = (TensorSpec("request", int64, (len(Request._fields),)), TensorSpec("memory", float32, ("size",)))


@dataclass(frozen=True)
class CostProbes:
    artifact: Artifact
    units: Mapping[str, int]  # of work in one step of each probe, in the order that requests number them

    def measure_machine(self, described: MeasuredCosts, seconds: float) -> MeasuredCosts:
        """The machine as measured, with a listed value wherever one agrees: the artifact's, or else the described.

        Other programs share the L3, so only the system can tell its size.
        """
        own = MeasuredCosts.of(self.artifact.target)
        found = cache_sizes(self._latencies(), own.costs.cores_per_l2)
        l1, l2 = (
            int(settled(name, [found.get(name, own.numbers[name])], [own.numbers[name], described.numbers[name]]))
            for name in ("l1", "l2")
        )
        sized = replace(self, artifact=replace(self.artifact, target=replace(self.artifact.target, l1=l1, l2=l2)))
        sittings = [sized._sitting(seconds / _SITTINGS) for _ in range(_SITTINGS)]
        return MeasuredCosts(l1, l2, own.l3, settled_costs(sittings, [own.costs, described.costs]))

    def _sitting(self, seconds: float) -> Costs:
        """On a busy machine a core's best times still hold. The rest would describe the other programs."""
        costs, listed = self.measure(seconds), self.artifact.target.costs
        if self._share_of_cores() >= _BUSY:
            return costs
        source = f"measured, with memory and threads as {listed.family}, {WHILE_BUSY}"
        return costs.updated({name: getattr(listed, name) for name in _OF_IDLE_MACHINE} | {"source": source})

    def _share_of_cores(self) -> float:
        """The processor time that this process gets while all its threads have work, over the most that it could."""
        executable = Executable(self.artifact, threads := min(self.artifact.target.cores, available_cores()))
        request = Request(self._number("clock"), _SPINNING_STEPS, tasks=threads * _SPINNING_TASKS)
        feeds = {"request": np.array(request, np.int64), "memory": np.zeros(_L1_BYTES, np.float32)}
        start = time.process_time()
        (seconds,) = executable.time(feeds)
        return (time.process_time() - start) / (threads * seconds)

    def _latencies(self) -> dict[int, float]:
        """The seconds of a load, by the bytes that the loads go round in."""
        executable, rng = Executable(self.artifact, 1), np.random.default_rng(0)
        memory = allocate_weights(_WORKING_SETS[-1]).view(np.float32)
        latencies = dict.fromkeys(_WORKING_SETS, np.inf)
        for size in _WORKING_SETS * _SITTINGS:
            _link_lines(memory[: size // memory.itemsize], rng)
            request = Request(self._number("chase"), max(_CHASED, size // CACHE_LINE // 4))
            times = executable.time({"request": np.array(request, np.int64), "memory": memory}, repeat=2)
            latencies[size] = min(latencies[size], times[-1] / request.steps)
        return latencies

    def measure(self, seconds: float = 2.0) -> Costs:
        """Which cores share a cache stays as the target has it. With one core, so does all that takes two to show."""
        target = self.artifact.target
        threads = min(target.cores, available_cores())
        requests = self._alone() | (self._together(threads) if threads > 1 else {})
        cycles = self._cycles(requests, threads, seconds)
        rates = {name: self._work(request) / cycles[name] for name, request in requests.items()}
        found = {
            **{name: rates[name] for name in _PLAIN_RATES},
            "adders": max(0.0, rates["pairs"] - rates["multipliers"]),
            "dot_speed": rates["dots"] / rates["multipliers"],
            "fma_latency": max(1, round(1 / rates["latency"])),
        }
        source = f"measured, with threads as {target.costs.family}"
        if threads > 1:
            found |= self._of_threads(requests, cycles, rates["l2_bytes"])
            found["shared_memory_bytes"] = rates["shared_memory"] / max(1, threads / target.costs.cores_per_l3)
            source = f"measured on {threads} cores"
        return target.costs.updated(found | {"source": source})

    def _of_threads(self, requests: Mapping[str, Request], cycles: Mapping[str, float], l2: float) -> dict[str, float]:
        """Each is what a launch takes beyond the parts that are known. Noise can make that seem to be nothing."""
        each = {name: cycles[name] / request.launches for name, request in requests.items()}
        launch = max(1, round(each["launch"] - _LAUNCH_STEPS * self.units["clock"]))
        levels = (requests["launch"].tasks - 1).bit_length()  # of the tree in which threads start each other
        passed = requests["sharing"].stride
        return {
            "launch_cycles": max(1, round(launch / levels)),
            "task_cycles": max(1, round((each["tasks"] - launch) / _TASKS_PER_CORE)),
            "sharing_bytes": passed / max(each["sharing"] - launch, passed / l2),
        }

    def _alone(self) -> dict[str, Request]:
        target = self.artifact.target
        computing = ("clock", "multipliers", "latency", "pairs", "dots", "loads", "stores", "shuffles")
        return {name: Request(self._number(name), _OPERATIONS // self.units[name]) for name in computing} | {
            "l2_bytes": self._over("stream", target.l2 // 2, launches=_LAUNCHES),
            "l3_bytes": self._over("stream", min(4 * target.l2, target.l3 // 2), launches=4),
            "memory_bytes": self._over("stream", self._beyond_caches(1)),
        }

    def _together(self, threads: int) -> dict[str, Request]:
        return {
            "shared_memory": self._over("stream", self._beyond_caches(threads) // threads, tasks=threads),
            "sharing": self._over("update", self.artifact.target.l2 // 4, _LAUNCHES, threads),
            "launch": Request(self._number("clock"), _LAUNCH_STEPS, _LAUNCHES, threads),
            "tasks": Request(self._number("multipliers"), 1, 2, threads * _TASKS_PER_CORE),
        }

    def _beyond_caches(self, threads: int) -> int:
        target = self.artifact.target
        l3s = ceil_div(threads, target.costs.cores_per_l3)
        return min(4 * (l3s * target.l3 + threads * target.l2), _LONGEST_STREAM)

    def _number(self, probe: str) -> int:
        return list(self.units).index(probe)

    def _over(self, probe: str, size: int, launches: int = 1, tasks: int = 1) -> Request:
        """Each task passes over so many bytes of its own."""
        steps = max(1, size // self.units[probe])
        return Request(self._number(probe), steps, launches, tasks, steps * self.units[probe])

    def _work(self, request: Request) -> int:
        return request.launches * request.tasks * request.steps * list(self.units.values())[request.probe]

    def _cycles(self, requests: Mapping[str, Request], threads: int, seconds: float) -> dict[str, float]:
        """The clock is measured too, since the nominal one is seldom the one that a core runs at."""
        times = self._times(requests, threads, seconds)
        hertz = self._work(requests["clock"]) / min(times["clock"])
        return {name: hertz * (min if name in _HARD_LIMITS else median)(each) for name, each in times.items()}

    def _times(self, requests: Mapping[str, Request], threads: int, seconds: float) -> dict[str, list[float]]:
        """The probes take turns, so that a busy spell or a change of clock meets them all alike."""
        deadline = time.perf_counter() + seconds
        executable = Executable(self.artifact, threads)
        sizes = {name: request.tasks * request.stride for name, request in requests.items()}
        memory = allocate_weights(max(_L1_BYTES, *sizes.values())).view(np.float32)
        memory[:] = 0.5  # pages that were never written are all one page
        times: dict[str, list[float]] = {name: [] for name in requests}
        while not times["clock"] or time.perf_counter() < deadline:
            for name, request in requests.items():
                feeds = {"request": np.array(request, np.int64), "memory": memory}
                repeat = 1 if sizes[name] > self.artifact.target.l3 else _REPEATS
                times[name].append(min(executable.time(feeds, repeat=repeat)))
        return times


def _link_lines(memory: Array, rng: np.random.Generator) -> None:
    """Makes one cycle of its cache lines in a random order: each starts with the index of the next."""
    words = memory.view(np.int64)
    order = rng.permutation(np.arange(0, len(words), CACHE_LINE // words.itemsize))
    words[order] = np.roll(order, -1)


def cache_sizes(latencies: Mapping[int, float], cores_per_l2: int) -> dict[str, int]:
    """Each cache ends where the latency takes a step up. One that shows no step is left out."""
    sizes, start = {}, 0
    for name, sharers in {"l1": 1, "l2": cores_per_l2}.items():
        level = [size for size in latencies if size >= start]
        beyond = next((size for size in level if latencies[size] > _NEXT_LEVEL * latencies[level[0]]), None)
        if beyond is None:
            break
        sizes[name], start = level[level.index(beyond) - 1] // sharers, 2 * beyond
    return sizes
