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
    """

    def __init__(self, records: log.Records | None = None) -> None:
        self._asked: dict[Workload, Query] = {}
        self._builds: dict[str, Query] = {}  # by graph
        self._overruling: dict[Verdict, None] = {}  # those that trials had to give way to
        super().__init__(records)

    @property
    def minds_misses(self) -> bool:
        return bool(self._trials or self._verdicts)

    def _propose(self, query: Query) -> Iterator[Choice]:
        self._asked[query.workload] = self._builds[query.graph] = query
        yield from self._updated(query)
        here, verdicts = Machine.of(query.target), self._verdicts_on(query)
        trials = [x for x in self._trials.get(query.workload, ()) if x.score <= 1 and not _objection(x, query)]
        for trial in sorted(trials, key=lambda trial: _rank(trial, query)):
            if verdicts and verdicts[0].machine.distance(here) <= trial.setting.machine.distance(here):
                self._overruling[verdicts[0]] = None
                break
            if trial.is_default:  # a search that found nothing is no reason to give up a bundled gain
                yield from last_resort(query)
            yield trial.choice
        if verdict := _first_final(verdicts):
            yield from _proposed(verdict.choices, query)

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
            build = self._builds.get(verdict.graph)
            if objection := _objection(verdict, build) if build else "it is for another model":
                notes.append(f"the verdict on {verdict.graph}: {objection}")
        for verdict in self._overruling:
            unfinished = "tuning was cut short before it verified them; tune again"
            notes.append(f"the trials: {unfinished if verdict.is_placeholder else 'the verdict decides every layer'}")
        return list(dict.fromkeys(notes))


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
