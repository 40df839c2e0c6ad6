"""The dispatch contexts that apply records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from tensmith.dispatch import log
from tensmith.dispatch.autotvm import AutoTVMRecord
from tensmith.dispatch.context import BuiltinContext, DispatchContext, Place, Query, last_resort
from tensmith.dispatch.records import MIXED, Machine, Trial, Verdict
from tensmith.dispatch.workload import DEFAULT, Choice, Workload
from tensmith.errors import RecordError
from tensmith.messages import first_few, logger


class _ApplyRecords(BuiltinContext):
    def __init__(self, records: log.Records | None = None) -> None:
        super().__init__()
        self._trials: dict[Workload, list[Trial]] = {}
        self._verdicts: list[Verdict] = []
        self._refusals: dict[str, bool] = {}  # and whether each was reported
        self.load(() if records is None else records)

    def load(self, records: log.Records) -> None:
        """Adds a log, a record, or several of either."""
        found = log.load(records)
        if foreign := sum(isinstance(record, AutoTVMRecord) for record in found):
            problem = "describe AutoTVM's kernels, not Tensmith's, and cannot be applied. Tune the model to get some"
            if foreign == len(found):
                raise RecordError(f"these records {problem}")
            logger.warning("%d of the records %s", foreign, problem)
        for record in found:
            if isinstance(record, Trial):
                self._trials.setdefault(record.setting.workload, []).append(record)
            elif isinstance(record, Verdict):
                self._verdicts.append(record)

    def _verdicts_on(self, query: Query) -> list[Verdict]:
        """Those that apply to the build, the nearest and latest first."""
        here = Machine.of(query.target)
        usable = (x for x in self._verdicts if x.graph == query.graph and not _objection(x, query))
        return sorted(usable, key=lambda x: (x.machine.distance(here), -x.timestamp))

    def refused(self, query: Query, choice: Choice, reason: str) -> None:
        self._refusals.setdefault(f"{choice} for {query.workload}: {reason}", False)

    def report(self) -> None:
        if new := [refusal for refusal, reported in self._refusals.copy().items() if not reported]:
            self._refusals.update(dict.fromkeys(new, True))
            logger.warning("passed over %s", first_few(new))


class ApplyHistoryBest(_ApplyRecords):
    """Applies a model's verdict if there is one, and otherwise each workload's best trial.

    Records from the same CPU come first, then those with the nearest thread count. None is proposed that failed, or
    that was not clearly faster than the default.

    A trial stands alone only if no verdict has judged it. A verdict on another graph may be on this very model, as an
    earlier version simplified it, and may have found that the trial makes the model slower.
    """

    def __init__(self, records: log.Records | None = None) -> None:
        self._asked: dict[Workload, Query] = {}
        self._builds: dict[str, Query] = {}  # by graph
        self._overruling: dict[Verdict, None] = {}  # those that trials had to give way to
        self._judged: dict[Verdict, frozenset[str]] = {}  # the fingerprints of the workloads that each ruled on
        self._unmatched: set[str] = set()  # graphs left with their defaults by a verdict on another graph
        self._warned: set[str] = set()
        self._building = ""  # the graph that asked last
        super().__init__(records)

    def load(self, records: log.Records) -> None:
        super().load(records)
        trials = [trial for trials in self._trials.values() for trial in trials]
        latest = (x for x in log.best(self._verdicts) if isinstance(x, Verdict))
        self._judged = {verdict: _judged_workloads(verdict, trials) for verdict in latest}

    @property
    def minds_misses(self) -> bool:
        return bool(self._trials or self._verdicts) and self._building not in self._unmatched  # one warning is enough

    def _propose(self, query: Query) -> Iterator[Choice]:
        self._asked[query.workload] = self._builds[query.graph] = query
        self._building = query.graph
        yield from self._updated(query)
        verdicts = self._verdicts_on(query)
        judges = [*verdicts, *self._other_verdicts_on(query)]
        trials = [x for x in self._trials.get(query.workload, ()) if x.score <= 1 and not _objection(x, query)]
        for trial in sorted(trials, key=lambda trial: _rank(trial, query)):
            if judge := next((x for x in judges if _overrules(x, trial, query)), None):
                self._overruling[judge] = None
                if not verdicts:
                    self._unmatched.add(query.graph)
                break
            if trial.is_default:  # a search that found nothing is no reason to give up a bundled gain
                yield from last_resort(query)
            yield trial.choice
        if verdict := _first_final(verdicts):
            yield from _proposed(verdict.choices, query)

    def _other_verdicts_on(self, query: Query) -> list[Verdict]:
        """Those on other graphs that ruled on this workload. Outside a build there is no graph to go by."""
        workload, here = query.workload.fingerprint, Machine.of(query.target)
        ruled = (verdict for verdict, judged in self._judged.items() if workload in judged)
        return [x for x in ruled if query.graph not in ("", x.graph) and x.machine.serves(here)]

    def report(self) -> None:
        super().report()
        if new := self._unmatched - self._warned:
            self._warned |= new
            logger.warning(
                "the records' verdict does not match this model, so the layers that it covered use their defaults. "
                "It was made for another model, or by another version of Tensmith. "
                "Tune again with the same log: its trials are reused"
            )

    def unused(self) -> list[str]:
        """Why records took no part in the builds so far, other than by being slower or older than another."""
        notes = list(self._refusals)
        for workload, trials in self._trials.items():
            if workload not in self._asked:
                notes.append(f"{workload}: the model has no such workload")
                continue
            for trial in trials:
                if objection := _objection(trial, self._asked[workload]):
                    notes.append(f"{workload}: {objection}")
                elif trial.error:
                    notes.append(f"{trial.choice} for {workload}: it failed ({trial.error})")
        for verdict in self._verdicts:
            build, unmatched = self._builds.get(verdict.graph), "it is for another model, or from another version"
            if objection := _objection(verdict, build) if build else unmatched:
                notes.append(f"the verdict on {verdict.graph}: {objection}")
        notes += [f"the trials: {self._why_overruled(verdict)}" for verdict in self._overruling]
        return list(dict.fromkeys(notes))

    def _why_overruled(self, verdict: Verdict) -> str:
        if verdict.is_placeholder:
            return "tuning was cut short before it verified them; tune again"
        if verdict.graph not in self._builds:
            return "a verdict that does not match this model may have rejected them; tune again"
        return "the verdict decides every layer"


def _judged_workloads(verdict: Verdict, trials: Iterable[Trial]) -> frozenset[str]:
    """The fingerprints of the workloads whose trials the verdict ruled on.

    If it does not list them, they are among those tried on its machine before it. A placeholder has no time to go by,
    so where nothing is older than the verdict, any trial may be its own.
    """
    if verdict.workloads:
        return verdict.workloads
    local = [trial for trial in trials if trial.setting.machine == verdict.machine]
    earlier = [trial for trial in local if trial.timestamp <= verdict.timestamp]
    return frozenset(workload.fingerprint for workload in {trial.setting.workload for trial in earlier or local})


def _overrules(verdict: Verdict, trial: Trial, query: Query) -> bool:
    """A trial outranks a verdict only by coming from a machine that is more like the build's."""
    here = Machine.of(query.target)
    return verdict.machine.distance(here) <= trial.setting.machine.distance(here)


def _objection(record: Trial | Verdict, query: Query) -> str | None:
    """Why the record cannot apply to the build that asks, if there is a reason."""
    machine, here = record.setting.machine if isinstance(record, Trial) else record.machine, Machine.of(query.target)
    if not machine.fits(here):
        return f"measured on {machine.cpu}, which has other registers"
    if not machine.serves(here):
        return f"tuned for the precision {machine.precision}, and this build has {here.precision}"
    if isinstance(record, Trial) and machine.precision == MIXED:
        return "only a verdict mixes precisions, since a trial does not know the whole model's error"
    if isinstance(record, Verdict) and record.weights not in ("", query.weights):
        return "its error was measured with other weights"
    return None


def _first_final(verdicts: Iterable[Verdict]) -> Verdict | None:
    return next((verdict for verdict in verdicts if not verdict.is_placeholder), None)


def _rank(trial: Trial, query: Query) -> tuple[object, ...]:
    """Sorts trials by how near their machine is, then by how near their sizes and epilogue are, then by speed."""
    setting = trial.setting
    elsewhere = query.sizes not in setting.sizes, setting.epilogue != query.epilogue
    return setting.machine.distance(Machine.of(query.target)), elsewhere, trial.score, str(trial.choice)


def _proposed(choices: Mapping[Place, Choice], query: Query) -> Iterator[Choice]:
    if query.place in choices:
        yield choices[query.place]
    yield DEFAULT


class ApplyGraphBest(_ApplyRecords):
    """Applies verdicts alone. They name nodes, so two layers with one workload may differ."""

    def __init__(self, records: log.Records | None = None) -> None:
        self.misses: list[Query] = []
        self._reported = 0
        super().__init__(records)

    def _propose(self, query: Query) -> Iterator[Choice]:
        yield from self._updated(query)
        if verdict := _first_final(self._verdicts_on(query)):
            yield from _proposed(verdict.choices, query)
        else:
            self.misses.append(query)

    def report(self) -> None:
        super().report()
        if missed := len(self.misses) - self._reported:
            logger.warning("the records have no verdict on this model for this target: %d nodes missed", missed)
        self._reported = len(self.misses)


class ApplyChoices(DispatchContext):
    """These choices at their places, and the defaults everywhere else."""

    keeps_sources = True

    def __init__(self, choices: Mapping[Place, Choice]) -> None:
        self._choices = choices

    def query(self, query: Query) -> Iterator[Choice]:
        return _proposed(self._choices, query)

    def refused(self, query: Query, choice: Choice, reason: str) -> None:
        logger.debug("passed over %s for %s: %s", choice, query.workload, reason)


apply_history_best = ApplyHistoryBest
apply_graph_best = ApplyGraphBest
