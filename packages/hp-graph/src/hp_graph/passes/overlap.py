"""Collectives that run while a block computes."""

from itertools import groupby, pairwise

from torch.fx import GraphModule, Node

from hp_graph.nodes import GATHER, hoist, place_of, sink


def overlap(graph: GraphModule) -> GraphModule:
    """Start each gather one block early, and wait for each reduction one block late."""
    launches = [node for node in graph.graph.nodes if "carries" in node.meta]
    gathers = groupby((node for node in launches if node.target is GATHER), lambda node: node.meta["carries"])
    for earlier, later in pairwise([list(group) for _, group in gathers]):
        anchor = _next_work(max(wait for launch in earlier for wait in launch.users))
        for launch in later:
            if launch > anchor:
                hoist(launch, anchor)
    for launch in (node for node in launches if node.target is not GATHER):
        (wait,) = launch.users
        anchor = _next_work(wait)
        while place_of(anchor) is not None:
            anchor = anchor.next
        sink(wait, anchor)
    return graph


def _next_work(node: Node) -> Node:
    while place_of(node) is None and node.op != "output":
        node = node.next
    return node
