"""Views made where they are used, so that other passes see which memory a region of the graph reads."""

from torch.fx import GraphModule

from hp_graph.nodes import copy_before, is_view, place_of


def localize_views(graph: GraphModule, region: str = "place") -> GraphModule:
    """Copy each view into the regions that use it. `region` is the key of `meta` that tells them apart."""
    for node in reversed(graph.graph.nodes):
        if not is_view(node) or place_of(node) is None:
            continue
        copies = {node.meta.get(region): node}
        for user in sorted(node.users):
            if (where := user.meta.get(region)) not in copies:
                copies[where] = copy_before(user, node)
                copies[where].meta[region] = where
            user.replace_input_with(node, copies[where])
        if not node.users:
            graph.graph.erase_node(node)
    return graph
