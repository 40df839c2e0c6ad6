"""The dispatch contexts that apply records."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from tensmith.dispatch import log
from tensmith.dispatch.autotvm import AutoTVMRecord
from tensmith.dispatch.calibration import Calibration
from tensmith.dispatch.context import BuiltinContext, DispatchContext, last_resort
from tensmith.dispatch.queries import Place, Query, Question
from tensmith.dispatch.records import Machine, Trial, Verdict
from tensmith.dispatch.workload import DEFAULT, Choice, Workload
from tensmith.errors import RecordError
from tensmith.messages import first_few, logger
from tensmith.target import Target
from tensmith.target.description import FP32, MIXED

_TUNE_AGAIN = "Tune again with the same log: its trials are reused"
_OTHER_MODEL = (
    "the records' verdict does not match this model, so the layers that it covered use their defaults. "
    "It was made for another model, or by another version of Tensmith"
)
_OTHER_BUILD = "its error was measured on a build that simplified the model in another way"
_OTHER_WEIGHTS = "it was tuned with other weights"


class _ApplyRecords(BuiltinContext):
    def __init__(self, records: log.Records | None = None) -> None:
        super().__init__()
        self._trials: dict[Workload, list[Trial]] = {}
        self._verdicts: list[Verdict] = []
        self._refusals: dict[str, bool] = {}  # and whether each was reported
        self._mismatches: dict[str, str] = {}  # by graph, why a verdict did not apply in full
        self._warned: set[str] = set()  # of those graphs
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
        usable = (x for x in self._verdicts if x.is_on(query.model, query.graph) and not _objection(x, query))
        return sorted(usable, key=lambda x: (x.machine.distance(here), -x.timestamp))

    def answer(self, question: Question) -> Iterator[Choice]:
        yield from self._updated(question)
        if verdict := _first_final(self._verdicts_on(question)):
            yield from _then_default(verdict.structure.get(question.place))

    @property
    def has_answers(self) -> bool:
        return super().has_answers or any(verdict.structure for verdict in self._verdicts)

    def with_measured_costs(self, target: Target, model: str) -> Target | None:
        if (verdict := log.verdict_for_costs(self._verdicts, Machine.of(target), model)) is None:
            return None
        return (
            verdict.measured_costs.applied_to(target)
            if verdict.measured_costs and verdict.uses_measured_costs
            else target
        )

    def calibration(self, query: Query) -> Calibration | None:
        verdict = _first_final(self._verdicts_on(query))
        return verdict.calibration if verdict else None

    def review(self, queries: Sequence[Query], questioned: Collection[Place]) -> None:
        build = queries[0]
        verdict = _first_final(self._verdicts_on(build))
        own = (x for x in self._verdicts if x.is_on(build.model, build.graph) and not x.is_placeholder)
        refused = [why for x in own if (why := _objection(x, build)) in (_OTHER_BUILD, _OTHER_WEIGHTS)]
        if refused and not (verdict and verdict.machine.precision != FP32):
            precision = Machine.of(build.target).precision
            self._mismatches[build.graph] = f"the verdict of {precision} precision is not applied, since {refused[0]}"
        elif verdict and (lost := verdict.unmatched(queries, questioned)):
            self._mismatches[build.graph] = (
                f"the records' verdict does not match this build in {len(lost)} of its "
                f"{len(verdict.choices) + len(verdict.structure)} choices, so those layers use their defaults"
            )

    def refused(self, query: Query, choice: Choice, reason: str) -> None:
        self._refusals.setdefault(f"{choice} for {query.workload}: {reason}", False)

    def report(self) -> None:
        """One warning says all that is new."""
        mismatches = {graph: why for graph, why in self._mismatches.copy().items() if graph not in self._warned}
        refusals = [refusal for refusal, reported in self._refusals.copy().items() if not reported]
        self._warned.update(mismatches)
        self._refusals.update(dict.fromkeys(refusals, True))
        if problems := [*mismatches.values(), *([f"passed over {first_few(refusals)}"] if refusals else [])]:
            logger.warning("%s. %s", "; ".join(problems), _TUNE_AGAIN)


class ApplyHistoryBest(_ApplyRecords):
    """Applies a model's verdict if there is one, and otherwise each workload's best trial.

    Records from the same CPU come first, then those with the nearest thread count. None is proposed that failed, or
    that was not clearly faster than the default.

    A trial stands alone only if no verdict has judged it. A verdict that seems to be on another model may be on this
    one, as another version read it, and may have found that the trial makes the model slower.
    """

    def __init__(self, records: log.Records | None = None) -> None:
        self._asked: dict[Workload, Query] = {}
        self._builds: dict[str, Query] = {}  # by graph
        self._overruling: dict[Verdict, None] = {}  # those that trials had to give way to
        self._judged: dict[Verdict, frozenset[str]] = {}  # the fingerprints of the workloads that each ruled on
        self._building = ""  # the graph that asked last
        super().__init__(records)

    def load(self, records: log.Records) -> None:
        super().load(records)
        trials = [trial for trials in self._trials.values() for trial in trials]
        latest = (x for x in log.best(self._verdicts) if isinstance(x, Verdict))
        self._judged = {verdict: _judged_workloads(verdict, trials) for verdict in latest}

    @property
    def minds_misses(self) -> bool:
        return bool(self._trials or self._verdicts) and self._building not in self._mismatches  # one warning is enough

    def _propose(self, query: Query) -> Iterator[Choice]:
        self._asked[query.workload] = self._builds[query.graph] = query
        self._building = query.graph
        yield from self._updated(query)
        verdicts = self._verdicts_on(query)
        judges = [*verdicts, *self._other_verdicts_on(query)]
        if not verdicts and any(x.machine.precision == MIXED for x in judges):  # none of its own trials will ask
            self._mismatches[query.graph] = _OTHER_MODEL
        trials = [x for x in self._trials.get(query.workload, ()) if x.score <= 1 and not _objection(x, query)]
        for trial in sorted(trials, key=lambda trial: _rank(trial, query)):
            if judge := next((x for x in judges if _overrules(x, trial, query)), None):
                self._overruling[judge] = None
                if not verdicts:
                    self._mismatches[query.graph] = _OTHER_MODEL
                break
            if trial.is_default:  # a search that found nothing is no reason to give up a bundled gain
                yield from last_resort(query)
            yield trial.choice
        if verdict := _first_final(verdicts):
            yield from _then_default(verdict.choice_for(query))

    def _other_verdicts_on(self, query: Query) -> list[Verdict]:
        """Those on other models that ruled on this workload. Outside a build there is no graph to go by."""
        workload, here = query.workload.fingerprint, Machine.of(query.target)
        ruled = (verdict for verdict, judged in self._judged.items() if workload in judged)
        return [x for x in ruled if query.graph and not x.is_on(query.model, query.graph) and x.machine.serves(here)]

    def unused(self) -> list[str]:
        """Why records took no part in the builds so far, other than by being slower or older than another."""
        notes = [*self._refusals, *(why for why in self._mismatches.values() if why != _OTHER_MODEL)]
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
            build, unmatched = self._build_of(verdict), "it is for another model, or from another version"
            if objection := _objection(verdict, build) if build else unmatched:
                notes.append(f"the verdict on {verdict.graph}: {objection}")
        notes += [f"the trials: {self._why_overruled(verdict)}" for verdict in self._overruling]
        return list(dict.fromkeys(notes))

    def _build_of(self, verdict: Verdict) -> Query | None:
        return next((x for x in self._builds.values() if verdict.is_on(x.model, x.graph)), None)

    def _why_overruled(self, verdict: Verdict) -> str:
        if verdict.is_placeholder:
            return "tuning was cut short before it verified them; tune again"
        if not self._build_of(verdict):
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
    if isinstance(record, Trial) or not query.graph:  # rewrites keep the precision, and come before any graph
        return None
    if machine.precision == MIXED and record.graph != query.graph:
        return _OTHER_BUILD
    return None if record.weights in ("", query.weights) else _OTHER_WEIGHTS


def _first_final(verdicts: Iterable[Verdict]) -> Verdict | None:
    return next((verdict for verdict in verdicts if not verdict.is_placeholder), None)


def _rank(trial: Trial, query: Query) -> tuple[object, ...]:
    """Sorts trials by how near their machine is, then by how near their sizes and epilogue are, then by speed."""
    setting = trial.setting
    elsewhere = query.sizes not in setting.sizes, setting.epilogue != query.epilogue
    return setting.machine.distance(Machine.of(query.target)), elsewhere, trial.score, str(trial.choice)


def _then_default(choice: Choice | None) -> Iterator[Choice]:
    if choice:
        yield choice
    yield DEFAULT


class ApplyGraphBest(_ApplyRecords):
    """Applies verdicts alone. They name places, so two layers with one workload may differ."""

    def __init__(self, records: log.Records | None = None) -> None:
        self.misses: list[Query] = []
        self._reported = 0
        super().__init__(records)

    def _propose(self, query: Query) -> Iterator[Choice]:
        yield from self._updated(query)
        if verdict := _first_final(self._verdicts_on(query)):
            yield from _then_default(verdict.choice_for(query))
        else:
            self.misses.append(query)

    def report(self) -> None:
        super().report()
        missed = sum(query.graph not in self._mismatches for query in self.misses[self._reported :])
        if missed:
            logger.warning("the records have no verdict on this model for this target: %d nodes missed", missed)
        self._reported = len(self.misses)


class ApplyChoices(DispatchContext):
    """These choices at their places, and the defaults everywhere else."""

    keeps_sources = hides_outer = True

    def __init__(self, choices: Mapping[Place, Choice], structure: Mapping[Place, Choice] | None = None) -> None:
        self._choices, self._structure = choices, structure or {}

    def query(self, query: Query) -> Iterator[Choice]:
        return _then_default(self._choices.get(query.place))

    def answer(self, question: Question) -> Iterator[Choice]:
        return _then_default(self._structure.get(question.place))

    @property
    def has_answers(self) -> bool:
        return bool(self._structure)

    def refused(self, query: Query, choice: Choice, reason: str) -> None:
        logger.debug("passed over %s for %s: %s", choice, query.workload, reason)


apply_history_best = ApplyHistoryBest
apply_graph_best = ApplyGraphBest
