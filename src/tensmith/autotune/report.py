"""One self-contained HTML page about a tuning run."""

from __future__ import annotations

import html
import io
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensmith.autotune.blocks import Block
from tensmith.autotune.results import Gain, Roof, Tuning
from tensmith.autotune.trade import TRADE_COLUMNS, trade_rows
from tensmith.bench.reports import milliseconds
from tensmith.dispatch.records import Verdict
from tensmith.errors import InputError, TensmithError
from tensmith.kernels.base import likely_size
from tensmith.messages import logger
from tensmith.runtime.files import File, replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_UNTUNED, _TUNED = "#9aa5b1", "#1769aa"
_MOST_BARS = 20
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1f2933 }
svg { max-width: 100%; height: auto } table { border-collapse: collapse; font-size: 13px }
th, td { padding: .3rem .6rem; border-top: 1px solid #dde2e7; text-align: left; vertical-align: top }
td { white-space: pre-line } td:nth-child(-n+4) { text-align: right; white-space: nowrap }
"""


def check_report(path: File) -> None:
    """To be called before tuning, so that no budget is spent on a page that cannot be written."""
    if Path(path).suffix.lower() not in (".html", ".htm") or not Path(path).parent.is_dir():
        raise InputError(f"the report must be an .html file in a folder that exists, not {path}")
    real = Path(os.path.realpath(path))  # the new page is written beside the old one
    if real.is_dir() or not all(os.access(x, os.W_OK) for x in (real, real.parent) if x.exists()):
        raise InputError(f"cannot write the report {path}: choose another file or folder")
    if not find_spec("matplotlib"):
        raise InputError("the report needs Matplotlib: pip install 'tensmith[report]'")


def write_report(tuning: Tuning, path: File) -> None:
    """A failure is only a warning, since raising would cost the caller the tuned model."""
    try:
        with replacing(path) as file:
            file.write(_page(tuning).encode())
    except TensmithError as error:
        logger.warning("the model is tuned, but there is no new report: %s", error)


def _page(tuning: Tuning) -> str:
    gains = sorted(tuning.gains, key=lambda gain: -gain.untuned_seconds)
    before, after = (milliseconds(seconds * 1e3) for seconds in (tuning.untuned_seconds, tuning.tuned_seconds))
    effort = f"{len(tuning.trials)} trials in {tuning.history[-1].seconds:.0f} s"
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Tuning report</title><style>{_STYLE}</style>',
        f"<h1>{before} ms to {after} ms</h1><p>{html.escape(str(tuning.verdict.machine))}; {effort}.</p>",
        f"<p><strong>{tuning.verdict.doubt}.</strong></p>" if tuning.verdict.is_noisy else "",
        f"<p>{html.escape(str(tuning.verdict.accuracy))}.</p>" if tuning.verdict.accuracy else "",
        _trade(tuning.verdict),
        _costs(tuning.verdict),
        f"<h2>Latency against tuning time</h2>{_latency(tuning)}",
    ]
    if gains:
        parts.append(f"<h2>Gain for each kernel</h2>{_bars(gains[:_MOST_BARS])}")
        parts.append(f"<h2>Roofline</h2>{_roofline(gains, tuning.roof)}<h2>Kernels</h2>{_table(gains)}")
    return "\n".join([*parts, "</html>"])


def _trade(verdict: Verdict) -> str:
    if not verdict.options:
        return ""
    advice = 'To take one of these builds, compile with the log, precision="mixed" and its error as the tolerance.'
    return f"<h2>Speed against error</h2>{_as_table([TRADE_COLUMNS, *trade_rows(verdict)])}<p>{advice}</p>"


def _costs(verdict: Verdict) -> str:
    if verdict.measured_costs is None:
        return ""
    use = "The kernels below start from a plan made with them" if verdict.uses_measured_costs else "They were not used"
    return f"<p>The machine's measured costs: {verdict.measured_costs}. {use}.</p>"


def _axes(height: float, x: str, y: str) -> Axes:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(9, height), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> str:
    axes.legend(frameon=False)
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _latency(tuning: Tuning) -> str:
    """The machine's speed drifts, so each point is scaled to the untuned time of the last comparison."""
    axes, untuned = _axes(3, "seconds of tuning", "ms"), tuning.untuned_seconds * 1e3
    points = [(x.seconds, (x.expected_seconds or 0) / x.untuned_seconds) for x in tuning.history if x.untuned_seconds]
    seconds, ratios = np.reshape(points[:-1], (-1, 2)).T
    axes.axhline(untuned, color=_UNTUNED, label="untuned")
    axes.step(seconds, ratios * untuned, where="post", color=_TUNED, label="expected from the trials")
    axes.plot(tuning.history[-1].seconds, tuning.tuned_seconds * 1e3, "o", color=_TUNED, label="measured in the model")
    axes.set_xlim(left=0)
    return _svg(axes)


def _bars(gains: Sequence[Gain]) -> str:
    axes, rows = _axes(1 + 0.3 * len(gains), "ms in one run of the model", ""), np.arange(len(gains))
    axes.barh(rows - 0.2, [gain.untuned_seconds * 1e3 for gain in gains], 0.4, color=_UNTUNED, label="untuned")
    axes.barh(rows + 0.2, [gain.tuned_seconds * 1e3 for gain in gains], 0.4, color=_TUNED, label="tuned")
    axes.set_yticks(rows, [f"{number}  {_name(gain.block)}" for number, gain in enumerate(gains, 1)], parse_math=False)
    axes.invert_yaxis()
    return _svg(axes)


def _name(block: Block) -> str:
    """A dynamic dimension is "?", as in a workload. Its formula can be wider than the chart."""
    anchors = block.anchors[0]
    shape = ", ".join(str(n) if isinstance(n, int) else "?" for n in anchors[-1].output.shape)
    return f"{' '.join(anchor.op.name for anchor in anchors)} [{shape}]"


def _work(block: Block) -> tuple[float, float]:
    """Operations of the plain algorithm, and the bytes that enter and leave, averaged over the sizes."""
    moved = [x for anchors in block.anchors for x in (anchors[0].inputs[:1] + anchors[-1].outputs)]
    moved += [x for anchors in block.anchors for node in anchors for x in node.inputs[1:]]
    task, total = block.tasks[0], sum(x.type.size * x.dtype.size for x in moved)
    size = float(np.mean([likely_size(total, sizes) for sizes in task.sizes]))
    return task.flops / task.count * len(block.anchors), size


def _roofline(gains: Sequence[Gain], roof: Roof) -> str:
    axes = _axes(4, "operations of the plain algorithm for each byte", "GFLOP/s")
    peak, bandwidth = roof.flops / 1e9, roof.bytes / 1e9
    points = []
    for number, gain in enumerate(gains, 1):
        flops, size = _work(gain.block)
        if flops and gain.tuned_seconds and gain.untuned_seconds:
            points.append((flops / size, flops / gain.untuned_seconds / 1e9, flops / gain.tuned_seconds / 1e9))
            axes.annotate(str(number), points[-1][::2], xytext=(4, 2), textcoords="offset points", fontsize=8)
    intensity, untuned, tuned = np.reshape(points, (-1, 3)).T
    ridge = peak / bandwidth
    ends = np.array([intensity.min(initial=ridge) / 2, ridge, intensity.max(initial=ridge) * 2])
    axes.loglog(ends, np.minimum(ends * bandwidth, peak), "k-", lw=1, label=f"{bandwidth:.0f} GB/s, {peak:.0f} GFLOP/s")
    axes.plot(intensity, untuned, "o", color=_UNTUNED, label="untuned")
    axes.plot(intensity, tuned, ".", color=_TUNED, label="tuned")
    return _svg(axes)


def _table(gains: Sequence[Gain]) -> str:
    rows = [["#", "count", "untuned ms", "tuned ms", "workloads", "tuned configs"]]
    for number, gain in enumerate(gains, 1):
        times = (milliseconds(seconds * 1e3) for seconds in (gain.untuned_seconds, gain.tuned_seconds))
        workloads = "\n".join(str(task.setting) for task in gain.block.tasks if not task.is_chain)
        rows.append([str(number), str(len(gain.block.anchors)), *times, workloads, "\n".join(map(str, gain.choices))])
    return _as_table(rows)


def _as_table(rows: Sequence[Sequence[str]]) -> str:
    tags = ["th", *["td"] * (len(rows) - 1)]
    lines = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=True)
    )
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
