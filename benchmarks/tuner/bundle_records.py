"""Makes the records that ship in the package: a verdict on each model of the zoo, for this CPU.

    python -m benchmarks.tuner.bundle_records --threads 1 2
    python -m benchmarks.tuner.bundle_records resnet18 --budget 20 --trials logs/*.jsonl

The second runs only the graph tuner, on earlier trials.
Records for other models, CPUs and thread counts stay. Run nothing else meanwhile.
"""

from functools import partial
from pathlib import Path

import tensmith
from benchmarks.lib.command_line import parser_for
from tensmith import autotune
from tensmith.dispatch import bundled, log


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=tensmith.zoo.NAMES)
    parser.add_argument("--threads", type=int, nargs="+", default=[None])
    parser.add_argument("--budget", type=float, default=120, help="seconds for each model and thread count")
    parser.add_argument("--trials", type=Path, nargs="+", default=[], help="logs to take trials from")
    options = parser.parse_args()
    trials = log.load(options.trials)
    tune = partial(autotune.tune_graph, measure_costs=False)  # a bundled verdict is applied to the listed costs
    tune = partial(tune, records=trials, tuner=None) if trials else tune
    for name in options.models:
        for threads in options.threads:
            tuning = tune(tensmith.zoo.get(name), tensmith.get_target("host", threads), budget=options.budget)
            log.pick_best(tuning.verdict, bundled.FILE)
            print(f"{name} on {tuning.verdict.machine}: {tuning}, {len(tuning.verdict.choices)} places changed")


if __name__ == "__main__":
    main()
