"""ONNX Runtime's OrtValue and IOBinding, over NumPy arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tensmith.dtypes import Array
from tensmith.errors import InputError
from tensmith.model import Model
from tensmith.runtime import checks
from tensmith.runtime.dlpack import from_dlpack
from tensmith.runtime.executable import Feeds


def type_name(dtype: np.dtype[Any]) -> str:
    return f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


def _dtype(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type, or ONNX's number for one."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else element_type)


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise InputError(f"a session keeps its values on the device 'cpu', not on {device_type!r}")


def _array_at(address: int, shape: Sequence[int], element_type: Any) -> Array:
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise InputError("the address of a bound buffer cannot be 0")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address or 0)), dtype).reshape(shape)


class OrtValue:
    """A tensor that shares the memory of its array."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, array: Array, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _check_device(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, tensor: Any) -> OrtValue:
        return cls.ortvalue_from_numpy(from_dlpack(tensor))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        return int(helper.np_dtype_to_tensor_dtype(self._array.dtype))

    def data_ptr(self) -> int:
        return int(self._array.ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor

    def update_inplace(self, values: Array | OrtValue) -> None:
        array = np.asarray(values)
        if (array.dtype, array.shape) != (self._array.dtype, self._array.shape):
            raise InputError(f"{array.dtype} {array.shape} cannot replace {self._array.dtype} {self._array.shape}")
        self._array[...] = array


class IOBinding:
    """Inputs, and places for outputs, that last from run to run. An output without a place gets a new array."""

    def __init__(self, session: Any) -> None:
        self._model: Model = session.model
        self._inputs: dict[str, Array] = {}
        self._places: dict[str, Array | None] = {}
        self._results: list[Array] = []

    def bind_cpu_input(self, name: str, array: Array) -> None:
        self._inputs[name] = array

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _array_at(buffer_ptr, shape, element_type)

    def bind_output(
        self, name: str, device_type: str = "cpu", device_id: int = 0, element_type: Any = None,
        shape: Sequence[int] | None = None, buffer_ptr: int | None = None,
    ) -> None:  # fmt: skip
        _check_device(device_type)
        if buffer_ptr is None:
            self._bind_output(name, None)
        elif element_type is None or shape is None:
            raise InputError(f"a buffer for the output {name!r} needs its element_type and shape")
        else:
            self._bind_output(name, _array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, ortvalue.numpy())

    def _bind_output(self, name: str, place: Array | None) -> None:
        output_positions(self._model, [name])
        self._places[name] = place

    def get_outputs(self) -> list[OrtValue]:
        return list(map(OrtValue, self._results))

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [y.copy() for y in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for on a CPU."""

    synchronize_outputs = synchronize_inputs

    def run(self, run_model: Callable[[Feeds, checks.Out | None], list[Array]]) -> None:
        """For the session to call. A place that is also an input is filled only after the run has read it."""
        places = {name: y for name, y in self._places.items() if y is not None}
        late = {name: y for name, y in places.items() if any(np.may_share_memory(x, y) for x in self._inputs.values())}
        results = run_model(self._inputs, {name: y for name, y in places.items() if name not in late} or None)
        for place, position in zip(late.values(), output_positions(self._model, list(late)), strict=True):
            checks.check_destination_shape(self._model.outputs[position], place, results[position].shape)
            OrtValue(place).update_inplace(results[position])
            results[position] = place
        self._results = [results[position] for position in output_positions(self._model, list(self._places))]


def output_positions(model: Model, names: Sequence[str]) -> list[int]:
    known = [spec.name for spec in model.outputs]
    if isinstance(names, str) or not isinstance(names, Iterable) or any(name not in known for name in names):
        raise InputError(f"outputs are chosen by a list of names from {known}, not by {names!r}")
    return list(map(known.index, names))
