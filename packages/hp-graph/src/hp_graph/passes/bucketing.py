"""One collective for each block, in place of one for each parameter."""

import operator
from collections import defaultdict
from functools import partial

import torch
from torch.fx import GraphModule, Node

from hp_graph.nodes import GATHER, REDUCE, SCATTER, WAIT, add_before, aten, hoist, sink


def bucket(graph: GraphModule) -> GraphModule:
    """Merge the collectives of one kind, type and group that serve the same unit and phase."""
    for op in (GATHER, SCATTER, REDUCE):
        buckets = defaultdict(list)
        for node in graph.graph.nodes:
            if node.target is op and "carries" in node.meta:
                buckets[node.meta["carries"], node.args[1:], node.meta["val"].dtype].append(node)
        for launches in buckets.values():
            if len(launches) > 1:
                _merge(sorted(launches))
    return graph


def _merge(launches: list[Node]) -> None:
    """Make one collective of several: a gather where the first was, a reduction where the last was."""
    op, (_, *settings) = launches[0].target, launches[0].args
    anchor = launches[0] if op is GATHER else launches[-1].next
    for launch in launches:
        if op is GATHER and launch.all_input_nodes[0] > anchor:
            hoist(launch.all_input_nodes[0], anchor)
    add = partial(add_before, anchor)
    # An unsharded tensor has a row for each rank.
    rows_in, rows_out = settings[1] if op is SCATTER else 1, settings[0] if op is GATHER else 1
    parts = [add(aten.view.default, launch.args[0], [rows_in, -1]) for launch in launches]
    merged = add(op, add(aten.view.default, add(aten.cat.default, parts, 1), [-1]), *settings)  # type: ignore[arg-type]
    merged.meta["carries"] = launches[0].meta["carries"]
    arrived = add(aten.view.default, add(WAIT, merged), [rows_out, -1])
    pieces = add(aten.split_with_sizes.default, arrived, [part.meta["val"].shape[1] for part in parts], 1)
    results = []
    for index, launch in enumerate(launches):
        piece = add(operator.getitem, pieces, index)
        if op is GATHER:
            piece = add(aten.clone.default, piece, memory_format=torch.contiguous_format)
        results.append(add(aten.view.default, piece, list(launch.meta["val"].shape)))
    after = results[-1].next
    for launch in launches:
        for user in [user for wait in launch.users for user in wait.users if user < after]:
            sink(user, after)
    for launch, result in zip(launches, results, strict=True):
        (wait,) = launch.users
        wait.replace_all_uses_with(result)
        launch.graph.erase_node(wait)
        launch.graph.erase_node(launch)
