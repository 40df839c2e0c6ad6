"""Times int8 models in Tensmith, ONNX Runtime and OpenVINO on the same files, with each one's distance from fp32.

    python -m benchmarks.models.quantized
    python -m benchmarks.models.quantized mobilenetv2 --threads 1

MiniLM is the dynamically quantized file that its publisher ships. The others are per-channel QDQ files from ONNX
Runtime's `quantize_static`, calibrated on random images. Run nothing else meanwhile.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import version_converter
from onnxruntime import quantization

import tensmith
from benchmarks.lib.command_line import add_models, add_rounds, new_table, parser_for, show
from benchmarks.lib.peers import Run, with_onnxruntime, with_openvino
from benchmarks.lib.timing import alternate
from benchmarks.suites.first import SUITE, Benchmark, Feeds, from_hub, image, other_feeds, tokens
from tensmith.target import available_cores

CALIBRATION_IMAGES = 8
PER_CHANNEL_OPSET = 13
ALLOWED_EXCESS = 1.1  # of ONNX Runtime's error


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, samples: list[Feeds]) -> None:
        self.samples = iter(samples)

    def get_next(self) -> Feeds | None:
        return next(self.samples, None)


def quantize(name: str, path: Path) -> None:
    quantize_static(SUITE[name].file(), path, [other_feeds(image(), 1000 + x) for x in range(CALIBRATION_IMAGES)])


def quantize_static(file: Path, path: Path, samples: list[Feeds]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        model = onnx.load(file)
        is_old = model.opset_import[0].version < PER_CHANNEL_OPSET
        model = version_converter.convert_version(model, PER_CHANNEL_OPSET) if is_old else model
        quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
        # On x86-64, ONNX Runtime runs signed activations several times slower.
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(prepared, path, Calibration(samples), per_channel=True, activation_type=unsigned)


QUANTIZED = {
    "minilm": Benchmark(
        "minilm_int8", partial(from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), tokens
    ),
    **{name: Benchmark(f"{name}_int8", partial(quantize, name), image) for name in ("mobilenetv2", "resnet50")},
}


def errors(engines: dict[str, Run], original: Run, samples: list[Feeds]) -> dict[str, float]:
    """The norm of each engine's difference from the fp32 model over all samples, relative to that model's outputs."""

    def outputs(run: Run) -> np.ndarray:
        return np.stack([run(feeds)[0].astype(np.float64) for feeds in samples])

    exact = outputs(original)
    return {name: float(np.linalg.norm(outputs(run) - exact) / np.linalg.norm(exact)) for name, run in engines.items()}


def compare(name: str, options: argparse.Namespace) -> tuple[list[str], bool]:
    """A row of the table, and whether Tensmith is as accurate as ONNX Runtime."""
    file, feeds, threads = QUANTIZED[name].file(), QUANTIZED[name].feeds(), options.threads
    shapes = None if options.dynamic else {name: x.shape for name, x in feeds.items()}
    engines = {
        "tensmith": tensmith.compile(file, shapes=shapes, threads=threads).run,
        "onnxruntime": with_onnxruntime(file, threads),
        "openvino": with_openvino(file, threads, shapes),
    }
    samples = [other_feeds(feeds, seed) for seed in range(options.samples)]
    error = errors(engines, with_onnxruntime(SUITE[name].file(), threads), samples)
    seconds = alternate({name: partial(run, feeds) for name, run in engines.items()}, options.rounds, options.seconds)
    speed_up = min(seconds["onnxruntime"], seconds["openvino"]) / seconds["tensmith"]
    cells = [*(f"{1e3 * s:.2f}" for s in seconds.values()), f"{speed_up:.2f}", *(f"{x:.2e}" for x in error.values())]
    return [name, *cells], error["tensmith"] <= ALLOWED_EXCESS * error["onnxruntime"]


def parse() -> argparse.Namespace:
    parser = parser_for(__doc__)
    add_models(parser, QUANTIZED)
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--dynamic", action="store_true", help="leave the dynamic dimensions open in every engine")
    parser.add_argument("--samples", type=int, default=16, help="inputs that the errors are taken over")
    add_rounds(parser, rounds=3, seconds=0.6)
    return parser.parse_args()


def main() -> int:
    options, engines = parse(), ("Tensmith", "ONNX Runtime", "OpenVINO")
    headings = [*(f"{name} int8 ms" for name in engines), "Over faster peer", *(f"{name} error" for name in engines)]
    table = new_table("Model", *headings, caption="Errors: relative L2 distance from the fp32 model")
    results = [compare(name, options) for name in options.models]
    for row, _ in results:
        table.add_row(*row)
    show(table)
    return 0 if all(accurate for _, accurate in results) else 1


if __name__ == "__main__":
    sys.exit(main())
