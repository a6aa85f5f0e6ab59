"""One call for equal calls of a tokenwise kernel, as when three projections each recompute their norm."""

from torch.fx import GraphModule, Node

from hp_graph.nodes import operator_of, place_of
from hp_kernels import TOKENWISE


def join_repeats(graph: GraphModule) -> GraphModule:
    """Join them only within one place, since a backward repeats a forward's call to save memory."""
    first: dict[str, Node] = {}
    for node in list(graph.graph.nodes):
        if (op := operator_of(node)) and op.namespace == TOKENWISE:
            call = f"{place_of(node)} {op} {node.args} {node.kwargs}"
            if (twin := first.setdefault(call, node)) is not node:
                node.replace_all_uses_with(twin)
                graph.graph.erase_node(node)
    return graph
