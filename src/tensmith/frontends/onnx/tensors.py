"""ONNX's element types and stored tensors."""

from onnx import TensorProto, helper

from tensmith import dtypes
from tensmith.dtypes import DType
from tensmith.errors import UnsupportedError

_TYPES = {helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in dtypes.ALL}


def element_type(code: int) -> DType:
    if code not in _TYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise UnsupportedError(f"tensors of type {name} are not supported")
    return _TYPES[code]
