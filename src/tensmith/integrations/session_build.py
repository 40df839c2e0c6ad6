"""Compiles an ONNX model for a session. One whose build is in the cache opens without this, and without onnx."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from onnx import ModelProto, ValueInfoProto

from tensmith.api.compile import compile
from tensmith.frontends import sources
from tensmith.frontends.onnx import OnnxFile, OnnxSource, read_onnx
from tensmith.frontends.onnx.files import nodes_in
from tensmith.frontends.onnx.importer import metadata
from tensmith.frontends.onnx.inputs import declared_spec, fed_inputs
from tensmith.frontends.onnx.maps import Labels, zipped_outputs
from tensmith.integrations.description import Description, NodeArg
from tensmith.integrations.overrides import Overrides, overridable
from tensmith.integrations.session_options import SessionOptions
from tensmith.integrations.values import type_name
from tensmith.model import Model
from tensmith.runtime.artifact import ANY_RANK, TensorSpec

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


def build_for_session(
    source: OnnxSource, chosen: SessionOptions, options: Mapping[str, Any]
) -> tuple[OnnxFile, Model, Description]:
    model = _compiler_for(file := read_onnx(source), chosen, options)(file)
    return file, model, _describe(file.model, model)


def with_overrides(source: OnnxSource, model: Model, chosen: SessionOptions, options: Mapping[str, Any]) -> Overrides:
    """A build for overrides is not calibrated, since the samples lack its further inputs."""
    return Overrides(file := read_onnx(source), model, _compiler_for(file, chosen, {**options, "samples": None}))


def _compiler_for(file: OnnxFile, chosen: SessionOptions, options: Mapping[str, Any]) -> Callable[[OnnxFile], Model]:
    """`compile`, with the sizes that the session's options fix in this model."""
    shapes = {x.name: shape for x in fed_inputs(file.model.graph) if any(shape := _overridden(x, chosen))}
    return partial(compile, **{**options, "shapes": shapes | sources.checked_shapes(options.get("shapes"))})


def _overridden(info: ValueInfoProto, options: SessionOptions) -> list[int | None]:
    by_name, by_denotation = options.sizes_by_name, options.sizes_by_denotation
    return [by_name.get(n.dim_param, by_denotation.get(n.denotation.lower())) for n in info.type.tensor_type.shape.dim]


def _describe(proto: ModelProto, model: Model) -> Description:
    labels = zipped_outputs(proto.graph)
    names = {dim.dim_param for x in proto.graph.input for dim in x.type.tensor_type.shape.dim}
    outputs = [
        _list_of_maps(info.name, labels[info.name]) if info.name in labels else _tensor(info, spec, names)
        for info, spec in zip(proto.graph.output, model.outputs, strict=True)
    ]
    inputs = list(map(_tensor, fed_inputs(proto.graph), model.inputs))
    defaults = [_tensor(x, declared_spec(x, {})) for x in overridable(proto)]
    return Description(inputs, outputs, SimpleNamespace(**metadata(proto)), defaults, labels, _random_operators(proto))


def _tensor(info: ValueInfoProto, spec: TensorSpec, input_names: Collection[str] | None = None) -> NodeArg:
    """A dynamic dimension has the name that the file gives it, or None. An unknown rank looks like a scalar's.

    That of an output may also have a size in the file, or be the same as one of `input_names`.
    """
    shape, dims = list[int | str | None](), info.type.tensor_type.shape.dim
    for axis, size in enumerate(() if spec.shape == ANY_RANK else spec.shape):
        name, stated = (dims[axis].dim_param, dims[axis].dim_value) if len(dims) == len(spec.shape) else ("", 0)
        if isinstance(size, int):
            shape.append(size)
        elif name or input_names is None:
            shape.append(name or None)
        else:
            shape.append(stated if stated > 0 else size if size in input_names else None)
    return NodeArg(spec.name, type_name(spec.dtype.numpy), shape)


def _random_operators(proto: ModelProto) -> dict[str, bool]:
    nodes = [node for node in nodes_in(proto) if node.op_type in _RANDOM]
    seeded = {node.op_type for node in nodes if any(attribute.name == "seed" for attribute in node.attribute)}
    return {node.op_type: node.op_type in seeded for node in nodes}


def _list_of_maps(name: str, labels: Labels) -> NodeArg:
    return NodeArg(name, f"seq(map({'string' if isinstance(labels[0], str) else 'int64'},tensor(float)))", [])
