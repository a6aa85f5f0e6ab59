"""Activation checkpointing as a pass: a block's activations are computed again for its backward."""

import operator
from collections import defaultdict

import torch
from torch.fx import GraphModule, Node

from hp_graph._compat import GROUPED_MM
from hp_graph.nodes import ROOT, aten, communicates, copy_before, is_size, is_view, operator_of, place_of
from hp_kernels import TOKENWISE

_COSTLY = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, GROUPED_MM)


def recompute(graph: GraphModule, *, selective: bool) -> GraphModule:
    """Copy each unit's forward nodes into its backward.

    `selective` saves the outputs of matmuls and attention. Random numbers and collectives never run twice.
    """
    units: dict[str, list[Node]] = defaultdict(list)
    for node in graph.graph.nodes:
        if (place := place_of(node)) and place.phase == "forward" and place.unit != ROOT:
            units[place.unit].append(node)
    for unit, nodes in units.items():
        again: set[Node] = set()
        for node in reversed(nodes):
            # What a later block reads is kept for that one's sake.
            leaves = any(_in("forward", user) and user.meta["place"].unit != unit for user in node.users)
            needed = any(user in again or _in("backward", user) for user in node.users)
            if needed and (is_view(node) or not (leaves or _is_kept(node, selective))):
                again.add(node)
        users = sorted({user for node in again for user in node.users if _in("backward", user)})
        copies: dict[Node, Node] = {}
        for node in filter(again.__contains__, nodes):
            copies[node] = copy_before(users[0], node, lambda given: copies.get(given, given))  # noqa: B023
        for user in users:
            for given in filter(copies.__contains__, user.all_input_nodes):
                user.replace_input_with(given, copies[given])
    graph.graph.eliminate_dead_code()
    return graph


def _in(phase: str, node: Node) -> bool:
    return (place := place_of(node)) is not None and place.phase == phase


def _is_kept(node: Node, selective: bool) -> bool:
    if node.target is operator.getitem:
        return _is_kept(node.all_input_nodes[0], selective)
    op = operator_of(node)
    if op is None or is_size(node) or communicates(node) or torch.Tag.nondeterministic_seeded in op.tags:
        return True
    is_opaque = op.namespace not in ("aten", TOKENWISE)
    return selective and (is_opaque or op.overloadpacket in _COSTLY or "attention" in op.name())
