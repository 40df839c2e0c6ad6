"""The commands that show, merge and prune tuning logs."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from tensmith.bench.reports import milliseconds, table
from tensmith.cli import options
from tensmith.cli.output import report

if TYPE_CHECKING:
    from tensmith.dispatch.log import Record

app = Typer(help="Show, merge and prune tuning logs, AutoTVM's included.", no_args_is_help=True, rich_markup_mode=None)

Logs = Annotated[list[Path], Argument(metavar="LOGS...", help="Tuning logs.")]
Out = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The log to write. It may exist already.")]
Every = Annotated[bool, Option("--all", help="List every record, and not only the best of each workload.")]


@app.command()
def show(logs: Logs, every: Every = False, as_json: options.Json = False) -> None:
    """List the best record of each workload, and each model's verdict."""
    from tensmith.dispatch import log

    found = log.load(logs)
    rows = [_describe(record) for record in (found if every else log.best(found))]
    failed = sum(bool(getattr(record, "error", None)) for record in found)
    cells = [[row["kind"], row["machine"], *_figures(row), row["workload"], row["config"]] for row in rows]
    text = table(["kind", "machine", "ms", "of default", "workload", "config"], cells, ["ms", "of default"])
    report(
        as_json,
        {"total": len(found), "failed": failed, "records": rows},
        f"{text}\n{len(found)} in all, {failed} failed",
    )


@app.command()
def merge(logs: Logs, output: Out, as_json: options.Json = False) -> None:
    """Append to one log the records of others that it does not have."""
    from tensmith.dispatch import log

    added = len(log.merge(logs, output))
    report(as_json, {"added": added, "log": str(output)}, f"added {added} to {output}")


@app.command()
def best(logs: Logs, output: Out, as_json: options.Json = False) -> None:
    """Write the best records. If the output exists, its own compete too, and those that lose are dropped."""
    from tensmith.dispatch import log

    kept = len(log.pick_best(logs, output))
    report(as_json, {"kept": kept, "log": str(output)}, f"kept {kept} in {output}")


def _describe(record: Record) -> dict[str, Any]:
    from tensmith.dispatch.records import Trial, Verdict

    def row(
        kind: str, machine: object, workload: object, config: object, seconds: float, **more: Any
    ) -> dict[str, Any]:
        names = {"kind": kind, "machine": str(machine), "workload": str(workload), "config": str(config)}
        return {
            **names,
            "seconds": seconds if math.isfinite(seconds) else None,
            "relative": None,
            "error": None,
            **more,
        }

    if isinstance(record, Trial):
        setting, outcome = record.setting, {"relative": record.relative, "error": record.error}
        return row("trial", setting.machine, setting, record.choice, record.seconds, **outcome)
    if isinstance(record, Verdict):
        ratio = record.tuned_seconds / record.untuned_seconds if record.untuned_seconds else None
        changed = f"places tuned: {len(record.choices) + len(record.structure)}" + (
            f". {record.accuracy}" if record.accuracy else ""
        )
        changed += ". Planned with measured costs" * record.uses_measured_costs
        changed = "a run that has not ended" if record.is_placeholder else changed
        model = f"model {record.model or record.graph}"
        more = {"relative": ratio, "measured_costs": record.measured_costs}
        return row("verdict", record.machine, model, changed, record.tuned_seconds, **more)
    return row("autotvm", record.target, record.workload, record.config, record.seconds, error=record.error)


def _figures(row: dict[str, Any]) -> tuple[str, str]:
    time = row["error"] or ("" if row["seconds"] is None else milliseconds(row["seconds"] * 1e3))
    return time, "" if row["relative"] is None else f"{row['relative']:.1%}"
