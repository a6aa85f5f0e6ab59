"""Views made where they are used, so that other passes see which memory a stretch of the graph reads."""

from collections.abc import Callable, Hashable

from torch.fx import GraphModule, Node

from hp_graph.nodes import copy_before, is_view, place_of


def localize_views(graph: GraphModule, region_of: Callable[[Node], Hashable] = place_of) -> GraphModule:
    for node in reversed(graph.graph.nodes):
        if not is_view(node) or place_of(node) is None:
            continue
        copies = {region_of(node): node}
        for user in sorted(node.users):
            if region_of(user) not in copies:
                copies[region_of(user)] = copy = copy_before(user, node)
                copy.meta["segment"] = user.meta.get("segment")
            user.replace_input_with(node, copies[region_of(user)])
        if not node.users:
            graph.graph.erase_node(node)
    return graph
