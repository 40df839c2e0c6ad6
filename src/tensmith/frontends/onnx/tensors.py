"""ONNX's element types and stored tensors."""

import math
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from tensmith import dtypes
from tensmith.dtypes import Array, DType
from tensmith.errors import ModelError, UnsupportedError
from tensmith.frontends.onnx.files import OnnxFile
from tensmith.frontends.onnx.limits import check_tensor
from tensmith.frontends.onnx.parsing import OWN_FILE
from tensmith.graph import TensorType
from tensmith.runtime.disposable import DisposableAllocator
from tensmith.runtime.memory import WORTH_CHECKING, check_usable
from tensmith.runtime.reading import FileVersion
from tensmith.sym import ceil_div

ELEMENT_TYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in dtypes.ALL}
_NIBBLE_TYPES: dict[int, DType] = {TensorProto.INT4: dtypes.int8, TensorProto.UINT4: dtypes.uint8}  # read as bytes
_MOST_SPARSE = 1 << 31  # elements of a sparse tensor, which a few bytes of file can declare


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else str(code)


def element_type(code: int) -> DType:
    if code not in ELEMENT_TYPES:
        raise UnsupportedError(f"tensors of type {type_name(code)} are not supported")
    return ELEMENT_TYPES[code]


def element_code(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


def holds_nibbles(tensor: TensorProto | SparseTensorProto) -> bool:
    return isinstance(tensor, TensorProto) and tensor.data_type in _NIBBLE_TYPES


class TensorReader:
    """Gives a model's tensors as arrays. None of them depends on a file once it is read."""

    def __init__(self, file: OnnxFile, disposable: bool = False) -> None:
        self._file = file
        self._allocate: Callable[[int], Array] = partial(np.empty, dtype=np.uint8)
        if disposable:
            self._allocate = DisposableAllocator()
        self._loaded = WeakValueDictionary[tuple[FileVersion, int, int], Array]()  # tied weights name the same bytes
        self._unchecked_bytes = 0

    def read(self, tensor: TensorProto | SparseTensorProto) -> Array:
        stored = tensor if isinstance(tensor, TensorProto) else tensor.values
        in_nibbles, shape = holds_nibbles(tensor), tuple(tensor.dims)
        dtype = _NIBBLE_TYPES[stored.data_type] if in_nibbles else element_type(stored.data_type)
        check_tensor(TensorType(dtype, shape))
        if min(shape, default=0) < 0:
            raise ModelError(f"tensor {stored.name!r} has the shape {shape}")
        try:
            if isinstance(tensor, SparseTensorProto):
                return self._dense(tensor, dtype, shape)
            if in_nibbles:
                return self._nibbles(tensor, shape).astype(dtype.numpy)
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, dtype, shape)
            return numpy_helper.to_array(tensor)
        except (ValueError, IndexError, OverflowError) as error:
            raise ModelError(f"the data of tensor {stored.name!r} does not fit its shape {shape}: {error}") from None

    def _nibbles(self, tensor: TensorProto, shape: tuple[int, ...]) -> Array:
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external(tensor, dtypes.uint8, (ceil_div(math.prod(shape), 2),))
            tensor = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes())
        return numpy_helper.to_array(tensor)

    def _external(self, tensor: TensorProto, dtype: DType, shape: tuple[int, ...]) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset, count = entries.get("location", ""), int(entries.get("offset", 0)), math.prod(shape)
        data = self._file.contents if OWN_FILE in entries else self._file.beside(location)
        if int(entries.get("length", count * dtype.size)) != count * dtype.size:
            raise ValueError(f"it is {entries['length']} bytes long")
        if offset < 0:
            raise ValueError(f"its offset is {offset}")
        if offset + count * dtype.size > len(data):
            raise ModelError(f"the weights file {location!r} is truncated: download or export it again")
        if isinstance(data, memoryview):
            return np.frombuffer(data, dtype.numpy, count, offset).reshape(shape)
        return self._load(data, offset, count * dtype.size).view(dtype.numpy).reshape(shape)

    def _load(self, file: FileVersion, offset: int, size: int) -> Array:
        if (array := self._loaded.get((file, offset, size))) is None:
            self._check_memory_for(size)
            file.read_into(array := self._allocate(size), offset)
            array.flags.writeable = False
            self._loaded[file, offset, size] = array
        return array

    def _check_memory_for(self, size: int) -> None:
        """Only now and then, for all that may be read until the next time: reading a container's limit is slow."""
        self._unchecked_bytes += size
        if self._unchecked_bytes >= WORTH_CHECKING:
            self._unchecked_bytes = 0
            check_usable(size + WORTH_CHECKING)

    def _dense(self, tensor: SparseTensorProto, dtype: DType, shape: tuple[int, ...]) -> Array:
        if math.prod(shape) > _MOST_SPARSE:
            raise UnsupportedError(f"a sparse tensor of shape {shape} is too large to store densely")
        dense, indices = np.zeros(shape, dtype.numpy), self.read(tensor.indices)
        positions = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
        dense.flat[positions] = self.read(tensor.values)
        return dense
