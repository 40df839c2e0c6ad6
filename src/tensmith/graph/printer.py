"""Graphs as text."""

from tensmith.graph.ir import Graph, Node, Value

_SHOWN_ELEMENTS = 6


def format_graph(graph: Graph, indent: str = "") -> str:
    names = {value: repr(value.name) if value.name else f"%in{i}" for i, value in enumerate(graph.inputs)}
    lines = [f"graph({', '.join(f'{names[value]}: {value.type}' for value in graph.inputs)}):"]
    for position, node in enumerate(graph.nodes):
        names |= {v: f"%{position}.{i}" if i else f"%{position}" for i, v in enumerate(node.outputs)}
        lines.append("  " + _format_node(node, names))
        lines += [format_graph(inner, indent + "    ").removeprefix(indent) for inner in node.subgraphs]
    lines.append(f"  return {', '.join(_format_value(value, names) for value in graph.outputs)}")
    return "\n".join(indent + line for line in lines)


def _format_node(node: Node, names: dict[Value, str]) -> str:
    results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
    arguments = [_format_value(value, names) for value in node.inputs]
    arguments += [f"{key}={value}" for key, value in node.op.attributes().items()]
    return f"{results} = {node.op.name}({', '.join(arguments)})" + (f"  # {node.name!r}" if node.name else "")


def _format_value(value: Value, names: dict[Value, str]) -> str:
    if value.data is None:
        return names[value]
    return str(value.data.tolist()) if value.data.size <= _SHOWN_ELEMENTS else f"<{value.type}>"
