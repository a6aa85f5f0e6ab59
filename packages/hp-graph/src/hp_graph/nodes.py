"""What passes know about a node, and how they add and move nodes."""

import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from hp_graph._compat import (
    COLLECTIVE_NAMESPACES,
    UNSAFE_VIEW,
    OpOverload,
    functional_collectives,
    is_mutable,
)

aten, collective = torch.ops.aten, functional_collectives
GATHER, SCATTER = collective.all_gather_into_tensor.default, collective.reduce_scatter_tensor.default
REDUCE, WAIT = collective.all_reduce.default, collective.wait_tensor.default
ROOT = ""


class NodePlace(NamedTuple):
    """One unit's forward or backward.

    A node's `meta["place"]` says where the model computes it. A collective's `meta["carries"]` says whose
    parameters or gradients it moves.
    """

    phase: Literal["forward", "backward"]
    unit: str  # This is a block's name, or ROOT.


def place_of(node: Node) -> NodePlace | None:
    """Return where the model computes a node, or None if a pass added it around the model's work."""
    place: NodePlace | None = node.meta.get("place")
    return place


def nodes_by_place(graph: Graph) -> Iterator[list[Node]]:
    """Yield each sequence of consecutive nodes that have one place."""
    return (list(run) for _, run in groupby(list(graph.nodes), place_of))


def operator_of(node: Node) -> OpOverload | None:
    return node.target if isinstance(node.target, OpOverload) else None


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return (op := operator_of(node)) is not None and (op.is_view or op is UNSAFE_VIEW)


def base_of(node: Node) -> Node:
    """Return the node that allocated this one's memory."""
    return base_of(node.all_input_nodes[0]) if is_view(node) or node.target is WAIT else node


def communicates(node: Node) -> bool:
    return (op := operator_of(node)) is not None and op.namespace in COLLECTIVE_NAMESPACES


def mutates(node: Node) -> bool:
    return (op := operator_of(node)) is not None and is_mutable(op)


def adds_to_a_sum(node: Node) -> bool:
    return any(given.meta.get("is_sum") for given in node.all_input_nodes)


def is_size(node: Node) -> bool:
    """Return whether a node gives a number, such as a symbolic size, and not a tensor."""
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def add_before(anchor: Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Add a call of `op` before `anchor`, with the fake value that it gives."""
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.call_function(op, args, kwargs)
    evaluate(node)
    return node


def evaluate(node: Node) -> None:
    """Set a node's fake value from those of its inputs."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda given: given.meta["val"])
    assert callable(node.target)
    with node.graph.owning_module.meta["fake_mode"]:  # type: ignore[union-attr]
        node.meta["val"] = node.target(*args, **kwargs)


def copy_before(anchor: Node, node: Node, inputs: Callable[[Node], Node] = lambda given: given) -> Node:
    """Add a copy of `node` before `anchor`, with the anchor's `meta["place"]`."""
    with anchor.graph.inserting_before(anchor):
        copy = anchor.graph.node_copy(node, inputs)
    copy.meta["place"] = place_of(anchor)
    return copy


def hoist(node: Node, anchor: Node) -> None:
    """Move a node, with what it needs, before an earlier one."""
    for moved in sorted(_reach(node, lambda n: (given for given in n.all_input_nodes if given > anchor))):
        anchor.prepend(moved)


def sink(node: Node, anchor: Node) -> None:
    """Move a node, with what needs it, before a later one."""
    for moved in sorted(_reach(node, lambda n: (user for user in n.users if user < anchor))):
        anchor.prepend(moved)


def _reach(node: Node, neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, left = {node}, [node]
    while left:
        new = set(neighbours(left.pop())) - found
        found |= new
        left += new
    return found


def outputs_of(graph: Graph) -> tuple[Node, list[Any], dict[str, Node]]:
    """Return the loss, the named values, and the gradients by parameter name."""
    found: Any = graph.output_node().args[0]
    return found[0], list(found[1]), dict(found[2])
