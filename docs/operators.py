"""Rewrites the tables at the end of operators.md from the converters: `python docs/operators.py`."""

from pathlib import Path

from onnx import defs

from tensmith.frontends.onnx.registry import CONVERTERS
from tensmith.frontends.onnx.schemas import NEWEST_OPSET
from tensmith.frontends.onnx.support import operator_problem

MARK = "<!-- The rest is written by operators.py. -->"


def updated(page: str) -> str:
    standard = {s.name for s in defs.get_all_schemas_with_history() if not s.domain and s.since_version <= NEWEST_OPSET}
    refused = {name for name in standard if operator_problem("", name, NEWEST_OPSET)}
    converted = {name for domain, name in CONVERTERS if not domain}
    rows = {
        "Default domain": standard & converted,
        "Default domain, through the specification's function body": standard - converted - refused,
        "Default domain, outside the specification": converted - standard,
        **{f"`{d}`": {name for other, name in CONVERTERS if other == d} for d, _ in sorted(CONVERTERS) if d},
        "**Not supported**": refused,
    }
    lines = [f"| {kind} | {len(names)} | {', '.join(sorted(names))} |" for kind, names in rows.items() if names]
    return "\n".join(
        [page.partition(MARK)[0] + MARK, "", "| Kind | Count | Operators |", "| --- | --- | --- |", *lines, ""]
    )


if __name__ == "__main__":
    path = Path(__file__).with_suffix(".md")
    path.write_text(updated(path.read_text()))
