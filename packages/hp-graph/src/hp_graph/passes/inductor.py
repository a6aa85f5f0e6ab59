"""Inductor gets each segment between collectives. Equal segments, as a model's layers are, compile once.

So the order that other passes chose stands, and the time to compile does not grow with the depth.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import GraphModule, Node

from hp_graph._compat import inductor_compile
from hp_graph.nodes import (
    add_before,
    adds_to_a_sum,
    aten,
    communicates,
    evaluate,
    is_size,
    is_view,
    mutates,
    place_of,
)
from hp_graph.passes.views import localize_views

# Neighbours with fewer nodes are compiled together.
_SMALL = 32


def compile_segments(graph: GraphModule, mode: str, report: Callable[[str], None]) -> GraphModule:
    """Return a new module that calls the compiled segments. `graph` still computes the same."""
    sizes = _hoist_sizes(graph)
    _number_segments(graph)
    localize_views(graph, "segment")
    runs = groupby(list(graph.graph.nodes), lambda node: node.meta.get("segment"))
    segments = [(number, list(nodes)) for number, nodes in runs]
    parts = {
        n: _Segment(nodes, sizes) for n, nodes in segments if n is not None and not all(map(is_view, nodes))
    }
    distinct, compiled = {part.key: part for part in parts.values()}, {}
    # Without its own generator, dropout draws what eager mode draws.
    options = {"fallback_random": True, "max_autotune": mode == "max-autotune"}
    for count, (key, part) in enumerate(distinct.items(), 1):
        report(f"compiling part {count} of {len(distinct)}")
        with torch.no_grad():
            compiled[key] = inductor_compile(part.module, part.examples, options)
    outer, copies = fx.Graph(), dict[Node, Node]()
    for number, nodes in segments:
        if part := parts.get(number):  # type: ignore[assignment]
            given = tuple(copies[node] for node in part.inputs)
            results = outer.call_function(_caller(compiled[part.key]), given)
            for at, node in enumerate(part.outputs):
                copies[node] = outer.call_function(operator.getitem, (results, at))
        else:
            for node in nodes:
                copies[node] = outer.node_copy(node, copies.__getitem__)
    return GraphModule(graph, outer)


def _caller(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def part(*inputs: Any) -> Any:
        return compiled(*inputs)

    return part


def _hoist_sizes(graph: GraphModule) -> list[Node]:
    """Compute sizes once, at the top. Return a node for each symbol, which every segment is given."""
    inputs, known = graph.graph.find_nodes(op="placeholder"), dict[Any, Node]()
    anchor = inputs[-1].next
    for node in inputs:
        for dim, size in enumerate(node.meta["val"].shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.expr not in known:
                known[size.node.expr] = add_before(anchor, aten.sym_size.int, node, dim)
    symbols, top = list(known.values()), {*inputs, *known.values()}
    with graph.graph.inserting_before(anchor):
        mark = graph.graph.call_function(int)
    for node in [node for node in graph.graph.nodes if node not in top and node is not mark]:
        if "val" not in node.meta and node.op == "call_function":
            evaluate(node)  # A user's pass added it.
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and (twin := known.get(value.node.expr)):
            node.replace_all_uses_with(twin)
            graph.graph.erase_node(node)
        elif is_size(node) and top.issuperset(node.all_input_nodes):
            node.meta["place"] = None
            mark.prepend(node)
            top.add(node)
            known |= {value.node.expr: node} if isinstance(value, torch.SymInt) else {}
    graph.graph.erase_node(mark)
    return symbols


def _number_segments(graph: GraphModule) -> None:
    def compiled_place(node: Node) -> Any:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        return None if communicates(source) or mutates(source) or adds_to_a_sum(source) else place_of(node)

    number, was_small = 0, False
    for place, run in groupby(list(graph.graph.nodes), compiled_place):
        nodes = list(run)
        small = place is not None and len(nodes) < _SMALL
        number, was_small = number if small and was_small else number + 1, small
        for node in nodes:
            node.meta["segment"] = None if place is None else number


class _Segment:
    """A segment as a graph of its own, whose text is the same for equal segments."""

    def __init__(self, nodes: Sequence[Node], sizes: Sequence[Node]) -> None:
        inside, graph = set(nodes), fx.Graph()
        outside = (given for node in nodes for given in node.all_input_nodes if given not in inside)
        self.inputs = list(dict.fromkeys([*sizes, *outside]))
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self.examples = [node.meta["val"] for node in self.inputs]
        copies = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(self.inputs)}
        for node in self.inputs:
            copies[node].meta["val"] = node.meta["val"]
        for node in nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        graph.output(tuple(copies[node] for node in self.outputs))
        self.module = GraphModule({}, graph)
        kinds = [
            (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in self.examples
        ]
        self.key = f"{self.module.code} {kinds}"
