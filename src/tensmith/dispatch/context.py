"""The stack of dispatch contexts, which propose configs to a build."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from inspect import signature
from itertools import chain
from typing import Any, Self, TypeVar, overload

from tensmith import extensions
from tensmith.dispatch.calibration import Calibration
from tensmith.dispatch.queries import Place, Query, Question
from tensmith.dispatch.renamed import current
from tensmith.dispatch.workload import DEFAULT, Choice, Workload
from tensmith.errors import ConfigError, InputError
from tensmith.messages import first_few, logger
from tensmith.target import Target, get_target

T = TypeVar("T")

_stack: ContextVar[tuple[DispatchContext, ...]] = ContextVar("dispatch", default=())
_last_resort: ContextVar[DispatchContext | None] = ContextVar("last resort", default=None)
_asking: ContextVar[Query | None] = ContextVar("asking", default=None)  # what a build is waiting to have answered


class _Current:
    def __get__(self, instance: object, owner: type) -> DispatchContext:
        return _active()[0]


class DispatchContext:
    """Entered with `with`, in one thread. What it has no valid proposal for is left to the context around it."""

    current = _Current()
    keeps_sources = False  # otherwise a proposal that names no source is put down to this context
    hides_outer = False  # it leaves nothing to the contexts around it

    def query(self, query: Query) -> Iterable[Choice]:
        """Proposals, best first. The build takes the first that is valid.

        A subclass may give just one, or None; and may take AutoTVM's `(target, workload)` in place of a query.
        """
        raise NotImplementedError

    def answer(self, question: Question) -> Iterable[Choice]:
        """Proposals for a choice of structure, best first, each like `question.default` with another value."""
        return ()

    @property
    def has_answers(self) -> bool:
        """Whether `answer` may propose anything. A build spares itself the questions if no context does."""
        return type(self).answer is not DispatchContext.answer

    def with_measured_costs(self, target: Target, model: str) -> Target | None:
        """The target to plan the model of this fingerprint for, if it knows the machine's measured costs."""
        return None

    def calibration(self, query: Query) -> Calibration | None:
        """The quantized weights for the build that this is a query of, if it has any."""
        return None

    @property
    def minds_misses(self) -> bool:
        """Whether workloads that fall through to their defaults deserve a warning while it is active."""
        return False

    def refused(self, query: Query, choice: Choice, reason: str) -> None:
        """Called with each of its proposals that is not valid."""
        logger.warning("passed over %s for %s: %s", choice, query.workload, reason)

    def review(self, queries: Sequence[Query], questioned: Collection[Place]) -> None:
        """Called before `report` with all that the Plan asked, even what contexts inside this one answered."""

    def report(self) -> None:
        """Called when a Plan is complete."""

    def __enter__(self) -> Self:
        _stack.set((*_stack.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _stack.set(_stack.get()[:-1])


class BuiltinContext(DispatchContext):
    """What the package's own contexts share: `update`, and AutoTVM's form of `query`."""

    def __init__(self) -> None:
        self._updates: dict[Workload | Place, dict[str | None, Choice]] = {}  # by a target's name, or None for all

    @overload
    def query(self, query: Query) -> Iterator[Choice]: ...
    @overload
    def query(self, query: str | Target, workload: object) -> Choice: ...
    def query(self, query: Any, workload: object = None) -> Iterator[Choice] | Choice:
        """Proposals for a Query.

        Given AutoTVM's `(target, workload)` instead, it returns just the first proposal: its own, or that of a context
        around it.
        """
        if workload is None:
            return self._propose(query)
        asking, target, entered = _asking.get(), get_target(query), (_outermost, *_stack.get())
        if asking and (workload is asking.key or asking.workload == workload):  # a subclass passes the question on
            whole = replace(asking, target=target)
        else:
            whole = Query(_as_workload(workload), target, (), (), ())
        around = reversed(entered[: entered.index(self)]) if self in entered else ()
        choice = next(chain(self._propose(whole), *(_proposals(context, whole) for context in around)), DEFAULT)
        if not asking:
            report()
        return choice

    def update(self, target: Any = None, workload: Any = None, choice: Any = None) -> None:
        """Sets a choice that outranks the records: `update([target,] workload, choice)`.

        A query's `place` may stand for the workload. Without a target, the choice is for all targets.
        """
        if choice is None:
            workload, choice = None, workload
        if workload is None:
            target, workload = None, target
        key = workload if isinstance(workload, Place) else _as_workload(workload)
        name = target and get_target(target).name
        choice = replace(_as_choice(choice), source="update")
        self._updates[key] = {**self._updates.get(key, {}), name: choice} if name else {None: choice}

    def answer(self, question: Question) -> Iterator[Choice]:
        return self._updated(question)

    @property
    def has_answers(self) -> bool:
        is_overridden = not type(self).answer.__module__.startswith("tensmith.")  # by a user's subclass
        return bool(self._updates) or is_overridden

    def _updated(self, query: Query) -> Iterator[Choice]:
        for key in (query.place, query.workload) if self._updates else ():
            by_target = self._updates.get(key, {})
            yield from (by_target[name] for name in (query.target.name, None) if name in by_target)

    def _propose(self, query: Query) -> Iterator[Choice]:
        raise NotImplementedError


class ApplyConfig(BuiltinContext):
    """Forces one choice wherever it is valid. `workload` is the last that was asked for."""

    def __init__(self, choice: Choice) -> None:
        super().__init__()
        self.choice = replace(current(_as_choice(choice)), source="forced")
        self.workload: Workload | None = None

    def _propose(self, query: Query) -> Iterator[Choice]:
        self.workload = query.workload
        yield from self._updated(query)
        yield self.choice

    def answer(self, question: Question) -> Iterator[Choice]:
        yield from self._updated(question)
        if self.choice.implementation == question.default.implementation:
            yield self.choice

    @property
    def has_answers(self) -> bool:
        return True

    def refused(self, query: Query, choice: Choice, reason: str) -> None:
        logger.debug("%s is not forced on %s: %s", choice, query.workload, reason)


class FallbackContext(BuiltinContext):
    """Gives the defaults. One lies under all other contexts; entering another hides those around it."""

    hides_outer = True

    def __init__(self, silent: bool = False) -> None:
        super().__init__()
        self.silent = silent
        self._missed: dict[Workload, None] = {}
        self._reported: set[Workload] = set()

    @property
    def minds_misses(self) -> bool:
        return True

    def _propose(self, query: Query) -> Iterator[Choice]:
        yield from self._updated(query)
        yield from last_resort(query)
        self._missed[query.workload] = None
        yield DEFAULT

    def clear_cache(self, target: object = None, workload: object = None) -> None:
        """`clear_cache([target,] workload)` forgets the workload's updates, and that it was warned of."""
        self._updates.pop(key := _as_workload(workload or target), None)
        self._reported.discard(key)

    def report(self) -> None:
        """Warns of the workloads that no record covered, unless the build was given no records at all."""
        missed, self._missed = self._missed, {}
        new = [workload for workload in missed.copy() if workload not in self._reported]
        if new and not self.silent and any(context.minds_misses for context in _stack.get()):
            self._reported.update(new)
            problem = "no record applies to these workloads, so they use their defaults"
            logger.warning("%s: %s. Tune again to cover them", problem, first_few(new))


_outermost = FallbackContext()
extensions.watch(lambda: _stack.get() or _outermost._updates)


def has_warned_of_misses() -> bool:
    return bool(_outermost._reported)


def _active() -> tuple[DispatchContext, ...]:
    return (*reversed(_stack.get()), _outermost)


def _visible() -> Iterator[DispatchContext]:
    """The active contexts that a build can reach, from the innermost outwards."""
    for context in _active():
        yield context
        if context.hides_outer and context is not _outermost:
            return
    if last := _last_resort.get():
        yield last


def answering() -> list[DispatchContext]:
    """The contexts to put a Question to, in order. One that has no answers may still insist on the default."""
    contexts = list(_visible())
    return contexts if any(context.has_answers for context in contexts) else []


def with_measured_costs(target: Target, model: str) -> Target:
    """With the measured costs of the innermost context that has a say."""
    return next(filter(None, (context.with_measured_costs(target, model) for context in _visible())), target)


def calibration_for(query: Query) -> Calibration | None:
    return next(filter(None, (context.calibration(query) for context in _visible())), None)


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Sets the variable for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def as_last_resort(context: DispatchContext | None) -> AbstractContextManager[None]:
    """Inside it, `context` is asked before a default is taken, unless a FallbackContext has been entered."""
    return holding(_last_resort, context)


def last_resort(query: Query) -> Iterable[Choice]:
    context, is_hidden = _last_resort.get(), any(isinstance(each, FallbackContext) for each in _stack.get())
    return context.query(query) if context and not is_hidden else ()


def _as_workload(workload: object) -> Workload:
    if not isinstance(workload, Workload):
        raise InputError(f"a workload must be a Workload, such as task.workload, not {workload!r}")
    return workload


def _as_choice(config: Any) -> Choice:
    """AutoTVM's configs name their implementation as `template_key`."""
    if isinstance(config, Choice):
        return config
    if not isinstance(name := getattr(config, "template_key", None), str):
        raise InputError(f"a config must be a Choice, such as Choice('direct', {{'tile': 8}}), not {config!r}")
    return Choice(name, {})


def _proposals(context: DispatchContext, query: Query) -> Iterator[Choice]:
    """What a context answers, as Choices that name their source, whichever form its `query` has."""
    ask: Callable[..., Any] = context.query
    if sum(x.default is x.empty and x.kind == x.POSITIONAL_OR_KEYWORD for x in signature(ask).parameters.values()) == 2:
        answer = ask(query.target, query.workload if query.key is None else query.key)
    else:
        answer = ask(query)
    is_one = not isinstance(answer, Iterable) or isinstance(answer, str | dict) or hasattr(answer, "template_key")
    for choice in map(_as_choice, () if answer is None else [answer] if is_one else answer):
        is_unsigned = choice.source == DEFAULT.source and not context.keeps_sources
        yield replace(choice, source=type(context).__name__) if is_unsigned else choice


def choose(query: Query, check: Callable[[Choice], object]) -> Choice | None:
    """The first proposal, from the innermost context outwards, that passes `check`. None asks for the default."""
    with holding(_asking, query):
        for context, choice in ((each, proposal) for each in _active() for proposal in _proposals(each, query)):
            if choice.is_fallback:
                break
            try:
                check(choice)
            except ConfigError as error:
                context.refused(query, choice, str(error))
            else:
                return choice
    return None


def report(queries: Sequence[Query] = (), questioned: Collection[Place] = ()) -> None:
    """Tells every active context that a Plan is complete, and what it asked."""
    for context in _visible() if queries else ():
        context.review(queries, questioned)
    for context in _active():
        context.report()


def clear_fallback_cache(target: object = None, workload: object = None) -> None:
    """`clear_cache` of the innermost FallbackContext."""
    next(context for context in _active() if isinstance(context, FallbackContext)).clear_cache(target, workload)
