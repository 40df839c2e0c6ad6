"""What the specification says of an operator at an opset: its defaults, its types and its function body."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TypeProto, defs, helper

from tensmith.errors import ModelError
from tensmith.frontends.onnx.tensors import ELEMENT_TYPES, element_code, type_name
from tensmith.graph import Value

OLDEST_OPSET = 7
NEWEST_OPSET = min(29, defs.onnx_opset_version())  # a later one may change what an operator means
Opsets = Mapping[str, int]


def domain_of(entry: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else entry.domain


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


class Schema:
    """Wraps onnx's OpSchema, whose every attribute is slow to read."""

    def __init__(self, schema: Any, opset: int) -> None:
        self._schema, self._opset = schema, opset
        self.version = schema.since_version
        self.defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
        self._attribute_types = {name: int(a.type) for name, a in schema.attributes.items()}
        # A type that a later opset allows means the same in an earlier one.
        newest = {x.name: x.types for x in defs.get_schema(schema.name, schema.domain).inputs}
        self._inputs = [
            (x.name, x.type_str if x.is_homogeneous else None, _dtype_names(x.types | newest.get(x.name, set())))
            for x in schema.inputs
        ]
        takes_tensors = all(allowed for *_, allowed in self._inputs)
        self.has_body = takes_tensors and (schema.has_function or schema.has_context_dependent_function)

    def check(self, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto]) -> None:
        if len(inputs) > self._schema.max_input:
            raise ModelError(f"it has {len(inputs)} inputs, but takes at most {self._schema.max_input}")
        for name, attribute in attributes.items():
            if attribute.type != self._attribute_types.get(name, attribute.type):
                wanted = AttributeProto.AttributeType.Name(self._attribute_types[name]).lower()
                raise ModelError(f"attribute {name!r} must be of type {wanted}")
        bound: dict[str, Value] = {}
        for position, value in enumerate(inputs):
            name, variable, allowed = self._inputs[min(position, len(self._inputs) - 1)]
            if value and allowed and value.dtype.name not in allowed:  # none are, where it takes a sequence
                raise ModelError(f"input {name} is {value.dtype}, not one of {', '.join(allowed)}")
            if value and variable and (first := bound.setdefault(variable, value)).dtype != value.dtype:
                raise ModelError(f"input {name} is {value.dtype}, but must match an earlier input, {first.dtype}")

    def body(self, node: NodeProto, inputs: Sequence[Value | None]) -> FunctionProto:
        """The operator in terms of others. Some bodies depend on the node's attributes and input types."""
        schema = self._schema
        if schema.has_context_dependent_function:
            version = self._nearest(schema.context_dependent_function_opset_versions)
            types = [_type_proto(value).SerializeToString() for value in inputs]
            text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        else:
            version = self._nearest(schema.function_opset_versions)
            text = schema.get_function_with_opset_version(version)
        if not text:
            raise ModelError("the specification does not define it for these attributes and inputs")
        function: FunctionProto = FunctionProto.FromString(text)
        return function

    def _nearest(self, versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= self._opset), default=min(versions))


@cache
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    # Protobuf gives bytes for a name that is not valid UTF-8, and an opset may be any int64.
    key = str(op_type), min(max(opset, 0), NEWEST_OPSET), str(domain)
    return Schema(defs.get_schema(*key), opset) if defs.has(*key) else None


def _dtype_names(types: Iterable[str]) -> list[str]:
    return [dtype.name for code, dtype in ELEMENT_TYPES.items() if f"tensor({type_name(code)})" in types]


def _type_proto(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(element_code(value.dtype), shape)
