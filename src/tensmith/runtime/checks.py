"""Turns what a caller passes into what generated code takes, or says what is wrong with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.dtypes import Array
from tensmith.errors import InputError
from tensmith.runtime.artifact import Artifact, TensorSpec
from tensmith.runtime.dlpack import from_dlpack
from tensmith.sym import LARGEST

Shape = tuple[int, ...]
Out = Array | Sequence[Array | None] | Mapping[str, Array]

# What Python's numbers may become, by NumPy's letter for their kind. Unlike arrays, they have no width of their own.
_LITERALS = {"b": ("bool",), "i": ("int", "uint", "float"), "u": ("uint", "float"), "f": ("float",)}


def shape_text(shape: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, shape))}{',' if len(shape) == 1 else ''})"


def _quoted(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "none"


def check_names(specs: Sequence[TensorSpec], feeds: object) -> None:
    names = [spec.name for spec in specs]
    if not isinstance(feeds, Mapping):
        raise InputError(f"inputs are given as a dict by name ({_quoted(names)}), not as {type(feeds).__name__}")
    problems = [f"input {name!r} is missing" for name in names if name not in feeds]
    problems += [f"there is no input {name!r}" for name in feeds if name not in names]
    if problems:
        raise InputError(f"{'; '.join(problems)}. The model's inputs are: {_quoted(names)}.")


def as_input(spec: TensorSpec, value: Any) -> Array:
    """`value` as a dense, aligned array of the input's type. It is copied only if it has to be."""
    array = _as_array(spec, value)
    if array.dtype.newbyteorder("=") != spec.dtype.numpy:
        raise InputError(
            f"input {spec.name!r} has type {array.dtype.name}, but the model takes {spec.dtype.name}. "
            f"Convert it with .astype({spec.dtype.name!r})."
        )
    _check_extents(spec, array.shape)
    try:
        return np.require(array, spec.dtype.numpy, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    except MemoryError:
        raise InputError(f"there is not enough memory for input {spec.name!r} of shape {array.shape}") from None


def _as_array(spec: TensorSpec, value: Any) -> Array:
    try:
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        if hasattr(value, "__dlpack__"):
            return from_dlpack(value)
        array = np.asarray(value)
        if isinstance(value, int | float | list | tuple) and (
            array.size == 0 or spec.dtype.kind in _LITERALS.get(array.dtype.kind, ())
        ):
            return np.array(value, spec.dtype.numpy)
        return array
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"input {spec.name!r} cannot be read as an array of {spec.dtype.name} in this machine's memory: {error}"
        ) from error


def _check_extents(spec: TensorSpec, shape: Shape) -> None:
    if max(shape, default=0) > LARGEST:
        raise InputError(f"input {spec.name!r} has shape {shape}, but no dimension may be above {LARGEST}")


def check_shapes(specs: Sequence[TensorSpec], shapes: Sequence[Shape]) -> None:
    first_seen: dict[str, tuple[int, str]] = {}
    for spec, shape in zip(specs, shapes, strict=True):
        if not _fits(shape, spec):
            raise InputError(
                f"input {spec.name!r} has shape {shape}, but the model takes {shape_text(spec.shape)}."
                + _shape_advice(shape, spec)
            )
        _check_extents(spec, shape)
        for dim, size in zip(spec.shape, shape, strict=True):
            if isinstance(dim, str) and (first := first_seen.setdefault(dim, (size, spec.name)))[0] != size:
                raise InputError(
                    f"dimension {dim!r} must have one size, but it is {first[0]} in input {first[1]!r} "
                    f"and {size} in input {spec.name!r}, which has shape {shape}"
                )


def _fits(shape: Shape, spec: TensorSpec) -> bool:
    return len(shape) == len(spec.shape) and all(
        isinstance(dim, str) or dim == size for dim, size in zip(spec.shape, shape, strict=True)
    )


def _shape_advice(shape: Shape, spec: TensorSpec) -> str:
    if _fits((1, *shape), spec):
        return "\nThe batch dimension seems to be missing: try x[None]."
    if len(shape) == 4 and _fits((shape[0], shape[3], shape[1], shape[2]), spec):
        return "\nThe channels seem to be last: try x.transpose(0, 3, 1, 2)."
    if len(shape) == 4 and _fits((shape[0], shape[2], shape[3], shape[1]), spec):
        return "\nThe channels seem to be first: try x.transpose(0, 2, 3, 1)."
    return ""


def as_destinations(artifact: Artifact, out: Out, feeds: Mapping[str, Any]) -> list[Array | None]:
    """The caller's array for each output that has one, checked in all but shape."""
    specs = artifact.outputs
    names = [spec.name for spec in specs]
    if isinstance(out, Mapping):
        if unknown := [name for name in out if name not in names]:
            raise InputError(f"out= names {_quoted(unknown)}, but the model's outputs are: {_quoted(names)}.")
        arrays = [out.get(name) for name in names]
    else:
        arrays = list(out) if isinstance(out, Sequence) else [out]
    if len(arrays) != len(specs):
        raise InputError(f"out= has {len(arrays)} entries, but the model's outputs are: {_quoted(names)}.")
    taken = [(f"input {spec.name!r}", _as_array(spec, feeds[spec.name])) for spec in artifact.inputs]
    for spec, array in zip(specs, arrays, strict=True):
        if array is not None:
            _check_destination(spec, array, taken)
            taken.append((f"out= for {spec.name!r}", array))
    return arrays


def _check_destination(spec: TensorSpec, array: object, taken: Sequence[tuple[str, Array]]) -> None:
    what = f"out= for {spec.name!r}"
    if not isinstance(array, np.ndarray):
        raise InputError(f"{what} must be a NumPy array, not {type(array).__name__}")
    if array.dtype != spec.dtype.numpy:
        raise InputError(f"{what} has type {array.dtype}, but the output is {spec.dtype.name}")
    if not array.flags.writeable:
        raise InputError(f"{what} is read-only")
    for other, memory in taken:
        if np.shares_memory(array, memory):
            raise InputError(f"{what} shares memory with {other}: give it an array of its own")


def check_destination_shape(spec: TensorSpec, array: Array, shape: Shape) -> None:
    if array.shape != shape:
        raise InputError(f"out= for {spec.name!r} has shape {array.shape}, but the output has shape {shape}")
