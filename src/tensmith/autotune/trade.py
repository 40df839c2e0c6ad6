"""What tuning to a tolerance has to say: which speed goes with which error, and what the user should know of that."""

from __future__ import annotations

import decimal
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensmith.autotune.verifier import Attempt
from tensmith.bench.reports import milliseconds
from tensmith.dispatch.records import Accuracy, Option, Verdict
from tensmith.dispatch.workload import Choice
from tensmith.kernels.gemm.microkernels import MICROKERNELS
from tensmith.messages import counted, logger
from tensmith.target.description import FP32

TRADE_COLUMNS = ("error", "held out", "ms", "speed-up", "layers")
_UP = decimal.Context(2, decimal.ROUND_CEILING)
_FAR = 100  # times the tolerance, from which an error is of no interest
_LEAST_GAIN = 0.04  # over the next more accurate build, to be worth showing


def with_trade(verdict: Verdict, accuracy: Accuracy, attempts: Sequence[Attempt]) -> Verdict:
    """The verdict with its accuracy and its options. Its calibration keeps only the precisions that those have."""
    lowered = (x for x in attempts if any(_precision_of(choice) != FP32 for choice in x.choices.values()))
    tried = [Option(x.ratio, x.errors.error, x.errors.held_out_error, x.choices) for x in lowered if x.errors]
    assert accuracy.held_out_error is not None
    ratio = verdict.tuned_seconds / verdict.untuned_seconds if verdict.choices else 1
    own = Option(ratio, accuracy.error, accuracy.held_out_error, verdict.choices)
    options = tuple(_best_for_their_errors(tried, own, accuracy.tolerance))
    precisions = {_precision_of(choice) for option in options for choice in option.choices.values()}
    calibration = verdict.calibration and verdict.calibration.only(precisions)
    for problem in _problems(accuracy, tried):
        logger.warning("%s", problem)
    return replace(verdict, accuracy=accuracy, options=options, calibration=calibration)


def _best_for_their_errors(tried: Sequence[Option], own: Option, tolerance: float) -> Iterator[Option]:
    """The most accurate first. Under the verdict's tolerance, the last is the verdict's `own`."""
    finer = [x for x in tried if x.error < own.error and x.ratio * (1 - _LEAST_GAIN) > own.ratio]
    coarser = [x for x in tried if tolerance < x.error < max(1, _FAR * tolerance)]
    to_beat = 1.0
    for option in sorted([*finer, own, *coarser], key=lambda option: option.error):
        if option.choices and (option is own or option.ratio < to_beat * (1 - _LEAST_GAIN)):
            to_beat = option.ratio
            yield option


def _problems(accuracy: Accuracy, tried: Sequence[Option]) -> Iterator[str]:
    tolerance, failed = accuracy.tolerance, [x.error for x in tried if x.error > accuracy.tolerance]
    if failed and len(failed) == len(tried):
        yield (
            f"no build in lower precision met the tolerance of {tolerance:g}, so the model stays in fp32. "
            f"The least error in {counted(len(failed), 'build')} was {min(failed):.2g}"
        )
    elif accuracy.held_out_error is not None and accuracy.held_out_error > tolerance:
        yield (
            f"the error on the held-out samples is {accuracy.held_out_error:.2g}, which is over the tolerance of "
            f"{tolerance:g}. Tune with more samples, or compile with a lower tolerance to take a more accurate build"
        )
    elif tried and accuracy.held_out < 2:
        yield (
            f"{counted(accuracy.held_out, 'held-out sample')} is too few to tell the error on new inputs. "
            "Tune with 16 samples or more"
        )


def trade_rows(verdict: Verdict) -> list[list[str]]:
    """The exact build, and then each option. An error is rounded up, so that it can be given as a tolerance."""
    rows = []
    for option in (Option(1, 0, 0, {}), *verdict.options):
        layers = Counter(map(_precision_of, option.choices.values()))
        text = ", ".join(f"{count} in {precision}" for precision, count in layers.most_common() if precision != FP32)
        text = (text or "all in fp32") + " (the result)" * (option.choices == verdict.choices)
        errors = (f"{float(_UP.create_decimal(repr(x))):g}" for x in (option.error, option.held_out_error))
        ms = milliseconds(verdict.untuned_seconds * option.ratio * 1e3)
        rows.append([*errors, ms, f"{1 / option.ratio:.2f}x", text])
    return rows


def _precision_of(choice: Choice) -> str:
    return next((kind.precision for kind in MICROKERNELS if kind.name == choice.config.get("microkernel")), FP32)
