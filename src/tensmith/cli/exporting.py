"""The command that writes a model as a C library."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import tensmith as ts
from tensmith.cli import options
from tensmith.cli.output import report

Folder = Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="The folder to write to.")]
Name = Annotated[str, Option("--name", metavar="NAME", help="What the files' and the functions' names start with.")]
Machine = Annotated[
    str | None,
    Option("--target", metavar="NAME", help="The machine to export for.  [default: a .tsm file's only one, or host]"),
]


@options.with_build
def export(
    model: options.ModelName,
    output: Folder = Path("out"),
    name: Name = "net",
    target: Machine = None,
    *,
    build: options.Build,
    as_json: options.Json = False,
) -> None:
    """Write a model as a C library, with a header and its weights."""
    machine = _default_target(model) if target is None else target
    exported = build.open(model, machine).export(output, name)
    files = {kind: str(path) for kind, path in asdict(exported).items()}
    report(as_json, files, "\n".join(f"wrote {path}" for path in files.values()))


def _default_target(model: str) -> str | ts.Target:
    """Exporting runs nothing, so a file's one build need not be for this machine."""
    from tensmith.runtime import saved

    builds = saved.read(model) if options.is_saved(model) else []
    return builds[0].target if len(builds) == 1 else "host"
