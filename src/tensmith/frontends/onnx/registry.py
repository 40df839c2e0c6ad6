"""The table of converters, and the view of an ONNX node that each one is given.

@converter("Softmax")
def _softmax(node: Node) -> Value:
    return ops.softmax(node[0], node.attribute("axis"))
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np

from tensmith import ops
from tensmith.dtypes import Array, DType
from tensmith.errors import ModelError, OpenInputError, UnsupportedError
from tensmith.frontends.onnx.tensors import element_type
from tensmith.graph import Value, sizes
from tensmith.graph.builder import origins
from tensmith.sym import LARGEST, Dim

_REQUIRED: Any = object()
_MOST_FIXED = 64  # elements in an input that is a setting. A larger one is data, and would need a build for every run.


@dataclass(frozen=True)
class Node:
    """An input that was left out is None. `attributes` includes the schema's defaults at the model's opset.

    A string attribute is a `str`, a list a tuple, a tensor an array, and a graph a function from Values to Values.
    """

    op_type: str
    opset: int
    inputs: tuple[Value | None, ...]
    attributes: Mapping[str, Any]
    outputs: tuple[str, ...]
    nibbles: frozenset[int] = frozenset()  # the inputs that are int4 or uint4 in the file, and bytes here

    def __getitem__(self, position: int) -> Value:
        """An input that must be there."""
        if (value := self.optional(position)) is None:
            raise ModelError(f"input {position} is missing")
        return value

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def filled(self, position: int) -> Value | None:
        """As `optional`, for an input that some models mark as absent by leaving it empty."""
        value = self.optional(position)
        return None if value is None or value.type.size == 0 else value

    def rest(self, first: int = 0) -> list[Value]:
        """The inputs from `first` on, which must all be there."""
        return [self[position] for position in range(first, len(self.inputs))]

    def wants(self, position: int) -> bool:
        """Whether the model gives this output a name."""
        return position < len(self.outputs) and self.outputs[position] != ""

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if (value := self.attributes.get(name, default)) is _REQUIRED:
            raise ModelError(f"attribute {name!r} is missing")
        return value

    def choice(self, name: str, options: Mapping[Any, T], default: Any = _REQUIRED) -> T:
        """What `options` holds for the attribute's value."""
        if (value := self.attribute(name, default)) not in options:
            raise ModelError(f"attribute {name!r} is {value!r}, not one of {', '.join(map(repr, options))}")
        return options[value]

    def dtype(self, name: str, default: DType = _REQUIRED) -> DType:
        """An attribute that names an element type."""
        if default is not _REQUIRED and not self.attributes.get(name):
            return default
        return element_type(self.attribute(name))

    def sizes(self, position: int, first: int = -(2**31), last: int = LARGEST) -> list[Dim]:
        """An input's elements as sizes. If only a run tells them, it fails unless they are from `first` to `last`."""
        fixed_size(self[position].type.size, f"the length of input {position}")
        return ops.read_sizes(self[position], first, last)

    def size(self, position: int, first: int = 0) -> Dim:
        """As `sizes`, for an input of one element."""
        return ops.read_sizes(ops.reshape(self[position], [1]), first, LARGEST)[0]

    def constant(self, position: int) -> Array:
        """An input that decides the graph's structure. The model is compiled for each value that it is given."""
        value = self[position]
        if value.type.size == 0:
            return np.empty(0, value.dtype.numpy)
        if value.data is None:
            needs_fixing(value, f"input {position}")
        return value.data

    def integers(self, position: int) -> list[int]:
        """As `constant`, for axes and the like."""
        return [int(n) for n in self.constant(position).flat]

    def axes(self, position: int) -> Sequence[int] | None:
        """The axes, which many operators took as an attribute before they took them as this input."""
        return self.integers(position) if self.optional(position) else self.attributes.get("axes")


def fixed_size(size: Dim, what: str) -> int:
    """A size that decides the graph's structure. The model is compiled for each value that it takes."""
    if not isinstance(size, int):
        needs_fixing(sizes([size]), what)
    return size


def needs_fixing(value: Value, what: str) -> NoReturn:
    """Raises the error that says which inputs to fix so that `value` becomes a constant."""
    read, measured = origins(value) or ([], [])
    values, shapes = frozenset(x.name for x in read), frozenset(x.name for x in measured)
    if not (read or measured) or not all(isinstance(n := x.type.size, int) and n <= _MOST_FIXED for x in read):
        raise UnsupportedError(f"{what} must be known while compiling, but depends on the data")
    causes = [f"the value of input {name!r}" for name in sorted(values)]
    causes += [f"the shape of input {name!r}" for name in sorted(shapes - values)]
    raise OpenInputError(f"{what} must be known while compiling, but depends on {' and '.join(causes)}", values, shapes)


T = TypeVar("T")
Converter = Callable[[Node], Value | Sequence[Value | None]]
C = TypeVar("C", bound=Converter)
CONVERTERS: dict[tuple[str, str], Converter] = {}


def converter(*op_types: str, domain: str = "") -> Callable[[C], C]:
    """Registers a function that gives a node's output, or its outputs with None for any that is not wanted."""

    def register(function: C) -> C:
        for op_type in op_types:
            assert (domain, op_type) not in CONVERTERS, f"{op_type} has two converters"
            CONVERTERS[domain, op_type] = function
        return function

    return register
