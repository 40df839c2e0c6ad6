"""Lets PyTorch take `as_strided` views of a graph's arguments, before the model runs.

Such a view reads the argument's storage, perhaps between or beyond its elements, and from an offset that may differ at
each call. The model is given only the elements.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from tensmith.frontends.torch.importer import is_size
from tensmith.frontends.torch.memory import viewed


def hoist_strided_views(module: GraphModule) -> Callable[[list[Any]], list[Any]]:
    """Turns those views into further placeholders. Gives a function that makes their values from the arguments."""
    inputs, prologue = module.graph.find_nodes(op="placeholder"), Graph()
    arguments = prologue.placeholder("arguments")
    copies = {node: prologue.call_function(operator.getitem, (arguments, i)) for i, node in enumerate(inputs)}
    for node in module.graph.nodes:
        is_free = node.op == "call_function" and (viewed(node) or is_size(node))
        if is_free and all(source in copies for source in node.all_input_nodes):
            copies[node] = prologue.node_copy(node, copies.__getitem__)
    views = [node for node in copies if node.target is torch.ops.aten.as_strided.default]
    prologue.output([copies[view] for view in views])
    prologue.eliminate_dead_code(lambda node: node.op != "call_function")
    for view in views:
        with module.graph.inserting_after(inputs[-1]):
            inputs.append(module.graph.placeholder(f"{view.name}_view"))
        view.replace_all_uses_with(inputs[-1], propagate_meta=True)
        module.graph.erase_node(view)
    return GraphModule({}, prologue).forward  # type: ignore[no-any-return]
