"""From choices to trials: builds them side by side, then times them while nothing else runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tensmith import compiler
from tensmith.autotune.race import Course, Result, race
from tensmith.autotune.task import Task
from tensmith.autotune.workers import Failure, Workers, time_limit
from tensmith.dispatch.records import Trial
from tensmith.dispatch.workload import Choice
from tensmith.errors import TargetError, TensmithError
from tensmith.graph import Graph
from tensmith.plan import Plan
from tensmith.runtime.artifact import Artifact
from tensmith.target import Target, available_cores
from tensmith.timing import Timing, check_count, check_duration, sweep_artifact

_MOST_BUILDERS = 16
_LONGEST_MESSAGE = 300


@dataclass(frozen=True, kw_only=True)
class LocalBuilder:
    timeout: float = 30.0  # seconds for one candidate
    n_parallel: int = field(default_factory=lambda: min(available_cores(), _MOST_BUILDERS))
    build_func: Callable[[Graph, Plan], Artifact] = compiler.build

    def __post_init__(self) -> None:
        check_duration("timeout", self.timeout)
        check_count("n_parallel", self.n_parallel)

    def build(self, graph: Graph, plan: Plan) -> Artifact:
        with time_limit(self.timeout):
            return self.build_func(graph, plan)


@dataclass(frozen=True, kw_only=True)
class LocalRunner(Timing):
    repeat: int | None = None  # None repeats a candidate for as long as it might be the best
    check_correctness: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("repeat", 1 if self.repeat is None else self.repeat)


@dataclass(frozen=True)
class MeasureOption:
    builder: LocalBuilder = field(default_factory=LocalBuilder)
    runner: LocalRunner = field(default_factory=LocalRunner)


measure_option = MeasureOption


def check_runnable(target: Target) -> None:
    if missing := target.missing_here():
        raise TargetError(f"tuning runs the code, and this machine lacks {', '.join(missing)} for {target.name}")


@contextmanager
def measuring(option: MeasureOption) -> Iterator[Measurer]:
    with Workers(option.builder.n_parallel, "build") as builders, Workers(1, "run") as runners:
        yield Measurer(option, builders, runners)


class Measurer:
    def __init__(self, option: MeasureOption, builders: Workers, runners: Workers) -> None:
        self._builder, self._runner, self._builders, self._runners = option.builder, option.runner, builders, runners
        self._courses: dict[Task, Course] = {}
        self.batch_size = max(6, 2 * self._builder.n_parallel)

    def measure(self, task: Task, choices: Sequence[Choice]) -> list[Trial]:
        """A trial for each choice, all of them valid. If the default itself fails, only a trial that says so."""
        others = [choice for choice in choices if choice != task.default]
        wanted = others if task in self._courses else [task.default, *others]
        artifacts = self._builders.map(self._builder.build, task.cut.graph, list(map(task.cut.plan, wanted)))
        built = dict(zip(wanted, artifacts, strict=True))
        if task not in self._courses:
            default = built.pop(task.default)
            course = default if isinstance(default, Failure) else self._course(task, default)
            if isinstance(course, Failure):
                return [_trial(task, task.default, course)]
            self._courses[task] = course
        runnable = {choice: x for choice, x in built.items() if isinstance(x, Artifact)}
        first, *rest = self._race(self._courses[task], list(runnable.values()))
        if isinstance(first, Failure):
            return [_trial(task, task.default, first)]
        outcomes = {choice: x for choice, x in built.items() if isinstance(x, Failure)} | {task.default: first}
        outcomes |= zip(runnable, rest, strict=True)
        return [_trial(task, choice, outcomes[choice]) for choice in choices]

    def _course(self, task: Task, default: Artifact) -> Course | Failure:
        feeds, runner = tuple(map(task.cut.feeds, task.sizes)), self._runner
        try:
            reference = tuple(map(task.cut.reference, feeds)) if runner.check_correctness else None
        except TensmithError as error:
            return Failure("run", f"made-up inputs and sizes do not suit it: {error}")
        sweep = sweep_artifact(task.target)
        return Course(default, task.cut.timed, feeds, reference, task.footprint, sweep, runner, runner.repeat)

    def _race(self, course: Course, artifacts: list[Artifact]) -> list[Result | Failure]:
        """If one takes the worker down, each runs again alone to find out which."""
        (outcome,) = self._runners.map(race, course, [artifacts])
        if not isinstance(outcome, Failure):
            return outcome
        if not artifacts:
            return [outcome]
        (default,) = self._race(course, [])
        if isinstance(default, Failure):
            return [default]
        alone = self._runners.map(race, course, [[artifact] for artifact in artifacts])
        return [default, *(x if isinstance(x, Failure) else x[1] for x in alone)]


def _trial(task: Task, choice: Choice, outcome: Result | Failure) -> Trial:
    is_default = choice == task.default
    if isinstance(outcome, Failure):
        return Trial(task.setting, choice, is_default, error=outcome.kind, message=outcome.message[:_LONGEST_MESSAGE])
    return Trial(task.setting, choice, is_default, outcome.costs, outcome.relative)
