"""What commands print."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tensmith.bench.reports import printable, table

if TYPE_CHECKING:
    from tensmith.dispatch import Records
    from tensmith.runtime.artifact import TensorSpec


def report(as_json: bool, data: Any, text: str) -> None:
    """`data` may hold dataclasses."""
    print(json.dumps(data, indent=2, default=asdict) if as_json else printable(text))


@contextmanager
def applying(records: Records | None, explain: bool) -> Iterator[None]:
    """Applies the records to builds in the block. `explain` then prints those that went unused, and why."""
    from tensmith.dispatch import apply_history_best

    with apply_history_best(records or ()) as history:
        yield
    for note in history.unused() if explain else ():
        print(f"not used: {printable(note)}", file=sys.stderr)


def specs_data(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape} for spec in specs]


def specs_table(heading: str, specs: Iterable[TensorSpec]) -> str:
    from tensmith.runtime.checks import shape_text

    return table([heading, "type", "shape"], ([spec.name, spec.dtype.name, shape_text(spec.shape)] for spec in specs))
