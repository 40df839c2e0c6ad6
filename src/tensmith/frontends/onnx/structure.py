"""How the nodes of an ONNX graph refer to each other."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from tensmith.errors import ModelError
from tensmith.frontends.onnx.schemas import domain_of

FunctionKey = tuple[str, str, str]


def local_functions(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    return {(domain_of(function), function.name, function.overload): function for function in model.functions}


def callee(node: NodeProto) -> FunctionKey:
    return domain_of(node), node.op_type, node.overload


def label(node: NodeProto) -> str:
    """A node with no name goes by that of its first output."""
    return str(node.name or next(filter(None, node.output), ""))


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def check_unique(graph: GraphProto) -> None:
    """A reader of a name that stands for two values could mean either."""
    names = Counter([*(x.name for x in graph.input), *(name for node in graph.node for name in node.output)])
    if repeated := [name for name, count in names.items() if name and count > 1]:
        raise ModelError(f"the model defines the value {repeated[0]!r} more than once")


def _reads(node: NodeProto) -> Iterator[str]:
    """The names that a node takes from its graph, those that its subgraphs take too."""
    yield from node.input
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)} | {name for n in graph.node for name in n.output}
        names = [*(name for inner in graph.node for name in _reads(inner)), *(x.name for x in graph.output)]
        yield from (name for name in names if name not in own)


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Each node after those that it reads, and otherwise as the file has them."""
    nodes = list(nodes)
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    placed: dict[int, NodeProto] = {}
    started = set[int]()
    stack = list(reversed(range(len(nodes))))
    while stack:
        if (position := stack.pop()) in placed:
            continue
        waits = [makers[name] for name in _reads(nodes[position]) if name in makers and makers[name] not in placed]
        if not waits:
            placed[position] = nodes[position]
        elif position in started:
            raise ModelError(f"node {label(nodes[position])!r} depends on its own result")
        else:
            started.add(position)
            stack += [position, *waits]
    return list(placed.values())
