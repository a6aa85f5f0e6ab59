"""What a graph communicates and holds, and the graph as text."""

import operator
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from torch import SymInt, Tensor
from torch.fx import GraphModule, Node

from hp_graph._compat import pytree, short_name
from hp_graph.nodes import WAIT, base_of, communicates, mutates, operator_of

_DUMP = re.compile(rb"(# .*\n)+# peak of live values: ")


@dataclass(frozen=True)
class Summary:
    """A graph's collectives and peak memory. Dynamic sizes count as they were at the capture."""

    collectives: Counter[str]  # This counts them by operator.
    collective_bytes: Counter[str]  # Each counts with the larger of its input and its result.
    peak_live_bytes: int  # This leaves out the graph's inputs, and assumes that no nodes are fused.

    def __str__(self) -> str:
        sizes = self.collective_bytes
        lines = [f"{name}: {count}, {sizes[name]:,} bytes" for name, count in self.collectives.items()]
        peak = f"peak of live values: {self.peak_live_bytes:,} bytes"
        return "\n".join([*(lines or ["no collectives"]), peak])


def summarize(graph: GraphModule) -> Summary:
    """Count a graph's collectives, and the most memory that its values hold at once."""
    nodes, counts, sizes = list(graph.graph.nodes), Counter[str](), Counter[str]()
    for node in nodes:
        if communicates(node) and node.target is not WAIT and (op := operator_of(node)):
            counts[short_name(op)] += 1
            sizes[short_name(op)] += max(_bytes(node), _bytes(node.all_input_nodes[0]))
    last_use = {base_of(given): at for at, node in enumerate(nodes) for given in node.all_input_nodes}
    live, peak, freed = 0, 0, Counter[int]()
    for at, node in enumerate(nodes):
        # An operator with several results holds them through the nodes that pick them out.
        makes = node.target is operator.getitem or isinstance(node.meta.get("val"), Tensor)
        if node.op == "call_function" and makes and base_of(node) is node and not mutates(node):
            live += _bytes(node)
            freed[last_use.get(node, at)] += _bytes(node)
        peak, live = max(peak, live), live - freed[at]
    return Summary(counts, sizes, peak)


def write(graph: GraphModule, file: Path) -> None:
    """Write the graph as Python code under its summary. A file that is no such dump keeps its name."""
    graph.recompile()
    heading = "".join(f"# {line}\n" for line in str(summarize(graph)).splitlines())
    file.parent.mkdir(parents=True, exist_ok=True)
    while os.path.lexists(file) and not (file.is_file() and _DUMP.match(file.read_bytes())):
        file = file.with_stem(f"{file.stem}_")
    file.unlink(missing_ok=True)
    file.write_text(heading + graph.print_readable(print_output=False), encoding="utf-8")


def _bytes(node: Node) -> int:
    tensors = (leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor))
    size: int | SymInt = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    # int() of a symbol would bind the graph to this size.
    return cast(int, size.node.hint) if isinstance(size, SymInt) else size
