"""The typed dataflow graph, its builder and the protocol that operators follow."""

from tensmith.graph.builder import GraphBuilder, apply, apply_many, constant, named, new_size, sizes, subgraph
from tensmith.graph.fold import known
from tensmith.graph.ir import Graph, Node, Value
from tensmith.graph.op import Halves, Kind, Op, Requirement, Sizes, TensorType

__all__ = [
    "Graph", "GraphBuilder", "Halves", "Kind", "Node", "Op", "Requirement", "Sizes", "TensorType", "Value", "apply",
    "apply_many", "constant", "known", "named", "new_size", "sizes", "subgraph",
]  # fmt: skip
