"""What passes know about a node, and how they add and move nodes."""

import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

aten, collective = torch.ops.aten, torch.ops._c10d_functional
GATHER, SCATTER = collective.all_gather_into_tensor.default, collective.reduce_scatter_tensor.default
REDUCE, WAIT = collective.all_reduce.default, collective.wait_tensor.default
ROOT = ""


class Place(NamedTuple):
    """In `meta["place"]`, where the model computes a node. In `meta["carries"]`, what a collective moves."""

    phase: Literal["forward", "backward"]
    unit: str  # a block's name, or ROOT


def place_of(node: Node) -> Place | None:
    """None for what a pass added around the model's own work."""
    place: Place | None = node.meta.get("place")
    return place


def runs(graph: Graph) -> Iterator[list[Node]]:
    """Stretches of nodes with one place."""
    return (list(run) for _, run in groupby(list(graph.nodes), place_of))


def operator_of(node: Node) -> torch._ops.OpOverload | None:
    return node.target if isinstance(node.target, torch._ops.OpOverload) else None


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return (op := operator_of(node)) is not None and (op.is_view or op is aten._unsafe_view.default)


def base_of(node: Node) -> Node:
    """The node that made this one's memory."""
    return base_of(node.all_input_nodes[0]) if is_view(node) or node.target is WAIT else node


def communicates(node: Node) -> bool:
    return (op := operator_of(node)) is not None and op.namespace in ("_c10d_functional", "_dtensor")


def mutates(node: Node) -> bool:
    return (op := operator_of(node)) is not None and op._schema.is_mutable


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def add_before(anchor: Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new node, with the fake value that it gives."""
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.call_function(op, args, kwargs)
    evaluate(node)
    return node


def evaluate(node: Node) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), lambda given: given.meta["val"])
    assert callable(node.target)
    with node.graph.owning_module.meta["fake_mode"]:  # type: ignore[union-attr]
        node.meta["val"] = node.target(*args, **kwargs)


def copy_before(anchor: Node, node: Node, inputs: Callable[[Node], Node] = lambda given: given) -> Node:
    """The copy takes the anchor's place."""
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
    """The loss, the named values, and the gradients by parameter name."""
    found: Any = graph.output_node().args[0]
    return found[0], list(found[1]), dict(found[2])
