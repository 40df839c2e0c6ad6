"""What commands print."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tensmith.reports import printable, table

if TYPE_CHECKING:
    from tensmith.runtime.artifact import TensorSpec


def report(as_json: bool, data: Any, text: str) -> None:
    """`data` may hold dataclasses."""
    print(json.dumps(data, indent=2, default=asdict) if as_json else printable(text))


def specs_data(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape} for spec in specs]


def specs_table(heading: str, specs: Iterable[TensorSpec]) -> str:
    from tensmith.runtime.checks import shape_text

    return table([heading, "type", "shape"], ([spec.name, spec.dtype.name, shape_text(spec.shape)] for spec in specs))
