"""Makes a model's first calls in both engines, and says how their results and times compare."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensmith.bench.reports import milliseconds, printable
from tensmith.integrations.session import Names
from tensmith.integrations.switch.real import Opener
from tensmith.runtime.executable import Feeds

Run = Callable[[Names, Feeds, Any], list[Any]]


class Comparison:
    def __init__(self, opener: Opener, calls: int) -> None:
        self._name, self._calls, self.calls_left, self._real = opener.name, calls, calls, None
        if calls:
            options = opener.copied_options()
            # Its threads would otherwise spin on the cores while Tensmith is timed.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            self._real = opener.open(options)

    def run(self, ours: Run, names: Names, feeds: Feeds, options: Any) -> list[Any]:
        """Tensmith's results. ONNX Runtime goes first, since a bound output may overwrite an input."""
        if (real := self._real) is None:  # another thread has just made the last call
            return ours(names, feeds, options)
        expected, their_ms = _timed(real.run, names, feeds, options)
        results, our_ms = _timed(ours, names, feeds, options)
        self.calls_left -= 1
        if self.calls_left <= 0:
            self._real = None
        times = f"Tensmith {milliseconds(our_ms)} ms, ONNX Runtime {milliseconds(their_ms)} ms"
        difference = _largest_difference(names or [y.name for y in real.outputs_meta], results, expected)
        line = f"tensmith check: {self._name}, call {self._calls - self.calls_left}: {times}; {difference}"
        print(printable(line), file=sys.stderr)
        return results


def _timed(run: Run, *arguments: Any) -> tuple[list[Any], float]:
    start = time.perf_counter()
    results = run(*arguments)
    return results, (time.perf_counter() - start) * 1e3


def _largest_difference(names: Sequence[str], results: Sequence[Any], expected: Sequence[Any]) -> str:
    from tensmith.autotune.metrics import relative_error  # slow to import

    pairs = dict(zip(names, zip(map(_as_array, results), map(_as_array, expected), strict=True), strict=True))
    errors = {name: relative_error(*pair) for name, pair in pairs.items()}
    if not any(errors.values()):
        return "no difference"
    ours, theirs = pairs[name := max(errors, key=errors.__getitem__)]
    if ours.shape != theirs.shape:
        return f"{name!r} has shape {ours.shape}, against {theirs.shape}"
    is_finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~is_finite], theirs[~is_finite], equal_nan=True):
        return f"{name!r} differs in where it is infinite or NaN"
    difference = np.abs(ours[is_finite] - theirs[is_finite]).max()
    return f"the largest difference is {difference:.2g} in {name!r}, which is {errors[name]:.2g} of its largest value"


def _as_array(result: Any) -> Any:
    """A list of maps becomes a matrix."""
    rows = [[row[key] for key in sorted(row)] for row in result] if isinstance(result, list) else result
    return np.asarray(rows, np.float64)
