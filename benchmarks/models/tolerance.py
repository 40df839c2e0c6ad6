"""Tunes fp32 files to a tolerance, and times them beside the peers in fp32 and on ONNX Runtime's int8 files.

    python -m benchmarks.models.tolerance logs
    python -m benchmarks.models.tolerance logs minilm --budget 0     precision="int8" with the samples, untuned

Tuning and ONNX Runtime's quantizer get the same samples. An error is the relative L2 distance from ONNX Runtime's fp32
output, on the worst of eight other photographs or texts. The folder keeps the logs and the quantized files. Run nothing
else meanwhile.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import numpy as np
from onnxruntime import quantization

import tensmith
from benchmarks.lib.command_line import add_models, add_rounds, empty_kernel_cache, parser_for
from benchmarks.lib.peers import Run, with_onnxruntime, with_openvino
from benchmarks.lib.real_inputs import fresh_inputs, samples_for
from benchmarks.lib.timing import alternate
from benchmarks.models.quantized import quantize_static
from benchmarks.suites.first import SUITE, Feeds

THREADS = 2
TRANSFORMERS = ("minilm", "bert_base", "vit_b16")
HEADINGS = (
    "Model", "Tensmith, ms", "Its error", "Faster peer in fp32, ms", "Speed-up",
    "Fastest peer in int8, ms", "Speed-up", "Least error in int8",
)  # fmt: skip


def tuned(name: str, samples: list[Feeds], settings: dict, options: argparse.Namespace) -> tensmith.Model:
    file, log = SUITE[name].file(), options.logs / f"{name}-{options.budget}.jsonl"
    if not options.budget:
        return tensmith.compile(file, precision="int8", samples=samples, **settings)
    if not log.exists():
        with empty_kernel_cache():
            tensmith.tune(
                file, options.budget, log, tolerance=options.tolerance, metric="l2", samples=samples, **settings
            )
    return tensmith.compile(file, precision="mixed", records=log, **settings)


def quantized_files(name: str, samples: list[Feeds], folder: Path) -> list[Path]:
    """For transformers, ONNX Runtime recommends dynamic quantization, which takes no samples. They get both kinds."""
    makers = {"static": partial(quantize_static, samples=samples)}
    if name in TRANSFORMERS:
        makers["dynamic"] = partial(quantization.quantize_dynamic, per_channel=True, op_types_to_quantize=["MatMul"])
    for kind, make in makers.items():
        if not (path := folder / f"{name}-{kind}.onnx").exists():
            make(SUITE[name].file(), path)
    return [folder / f"{name}-{kind}.onnx" for kind in makers]


def peers(file: Path, shapes: dict) -> dict[str, Run]:
    return {
        f"{file.name} in ONNX Runtime": with_onnxruntime(file, THREADS),
        f"{file.name} in OpenVINO": with_openvino(file, THREADS, shapes),
    }


def worst_error(run: Run, fresh: list[Feeds], expected: list[np.ndarray]) -> float:
    return max(np.linalg.norm(run(x)[0] - y) / np.linalg.norm(y) for x, y in zip(fresh, expected, strict=True))


def compare(name: str, options: argparse.Namespace) -> tuple[list[str], float]:
    """A row of the table, and the speed-up over fp32."""
    feeds = SUITE[name].feeds()
    shapes, samples, fresh = (
        {key: x.shape for key, x in feeds.items()},
        samples_for(name, feeds),
        fresh_inputs(name, feeds),
    )
    model = tuned(name, samples, {"shapes": shapes, "threads": THREADS, "bundled": False}, options)
    exact, files = peers(SUITE[name].file(), shapes), quantized_files(name, samples, options.logs)
    quantized = {key: run for file in files for key, run in peers(file, shapes).items()}
    expected = [next(iter(exact.values()))(x)[0] for x in fresh]
    own_error, *errors = (worst_error(run, fresh, expected) for run in (model.run, *quantized.values()))
    calls = {key: partial(run, fresh[0]) for key, run in {"own": model.run, **exact, **quantized}.items()}
    ms = {key: 1e3 * seconds for key, seconds in alternate(calls, options.rounds, options.seconds).items()}
    own, fp32, int8 = ms["own"], min(map(ms.get, exact)), min(map(ms.get, quantized))
    figures = (f"{x:.2f}" for x in (fp32, fp32 / own, int8, int8 / own))
    return [name, f"{own:.2f}", f"{own_error:.3f}", *figures, f"{min(errors):.3f}"], fp32 / own


def main(options: argparse.Namespace) -> None:
    options.logs.mkdir(parents=True, exist_ok=True)
    print(f"| {' | '.join(HEADINGS)} |\n{'| --- ' * len(HEADINGS)}|")
    speed_ups = []
    for name in options.models:
        cells, speed_up = compare(name, options)
        print(f"| {' | '.join(cells)} |", flush=True)
        speed_ups.append(speed_up)
    print(f"| Geometric mean | | | | {statistics.geometric_mean(speed_ups):.2f} | | | |")


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("logs", type=Path)
    add_models(parser, SUITE)
    parser.add_argument("--budget", type=int, default=90, help="seconds of tuning for each model")
    parser.add_argument("--tolerance", type=float, default=0.05)
    add_rounds(parser, rounds=4, seconds=1.2)
    main(parser.parse_args())
