"""How large a model may be. Each limit is far above real use, and turns a hang or a crash into a quick refusal."""

from tensmith.errors import UnsupportedError
from tensmith.graph import TensorType

MOST_NODES = 1_000_000  # with every call of a function expanded
MOST_NESTING = 24  # of subgraphs and calls
MOST_AXES = 16
MOST_BYTES = 1 << 40  # in one tensor


def check_tensor(type: TensorType) -> None:
    if type.rank > MOST_AXES:
        raise UnsupportedError(f"a tensor has {type.rank} axes, and the limit is {MOST_AXES}")
    size = type.dtype.size
    for extent in type.shape:
        size *= extent if isinstance(extent, int) and extent else 1
    if size > MOST_BYTES:
        raise UnsupportedError(f"a tensor of type {type} is over the limit of {MOST_BYTES >> 40} TiB")
