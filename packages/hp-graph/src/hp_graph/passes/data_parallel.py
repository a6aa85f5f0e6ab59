"""DDP, FSDP and HSDP: parameters gathered before a block, and gradients reduced after its backward."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from hp_graph._compat import TO_COPY
from hp_graph.nodes import (
    GATHER,
    REDUCE,
    ROOT,
    SCATTER,
    WAIT,
    NodePlace,
    add_before,
    aten,
    base_of,
    hoist,
    is_view,
    nodes_by_place,
    outputs_of,
    place_of,
)
from hp_graph.sharding import GraphParameter, rows_per_shard
from hp_mesh import Axis, MeshContext, local_part


def data_parallel(
    graph: GraphModule, parameters: Sequence[GraphParameter], mesh: MeshContext, *, reshard: bool, mean: bool
) -> GraphModule:
    """Make the graph take this rank's shards in their own type, and return their reduced gradients."""
    ends = {node: (run[0], _next_anchor(run[-1])) for run in nodes_by_place(graph.graph) for node in run}
    output = graph.graph.output_node()
    loss, values, gradients = outputs_of(graph.graph)
    taken = {base_of(node) for node in (loss, *values) if isinstance(node, Node)}
    # Reductions are added first, since they go before the gathers that the next block starts with.
    for each in (each for each in parameters if each.name in gradients):
        gradient = gradients[each.name]
        base = base_of(gradient)
        anchor = ends[base][1] if place_of(base) else output
        if gradient > anchor:
            hoist(gradient, anchor)
        shared = base in taken or base.op != "call_function"
        gradients[each.name] = _reduced(gradient, each, anchor, mesh, mean=mean, shared=shared)
        taken.add(base)
    output.args = ((loss, values, gradients),)
    for each, node in zip(parameters, graph.graph.find_nodes(op="placeholder"), strict=False):
        dtype, local, copies = node.meta["val"].dtype, local_part(each.parameter), dict[str, Node]()
        with graph.meta["fake_mode"]:
            node.meta["val"] = torch.empty(local.shape, dtype=local.dtype, device=local.device)
        for user in sorted(node.users):
            place = place_of(user) or NodePlace("backward", ROOT)
            phase = place.phase if reshard and each.sharded and each.unit != ROOT else "forward"
            if phase not in copies:
                anchor = ends[user][0] if place_of(user) else user
                carries = NodePlace(phase, each.unit)
                copies[phase] = _gathered(node, each, dtype, carries, anchor, mesh.dp_shard)
            user.replace_input_with(node, copies[phase])
    return graph


def _next_anchor(node: Node) -> Node:
    """Return the next node, past the views that only the output reads, which are about to move."""
    node = node.next
    while place_of(node) is None and is_view(node):
        node = node.next
    return node


def _gathered(
    node: Node, parameter: GraphParameter, dtype: torch.dtype, carries: NodePlace, anchor: Node, axis: Axis
) -> Node:
    if node.meta["val"].dtype != dtype:
        node = add_before(anchor, TO_COPY, node, dtype=dtype)
    if not parameter.sharded:
        return node
    rows = rows_per_shard(parameter.shape[0], axis)
    whole = _collective(anchor, carries, axis, GATHER, _with_rows(anchor, node, rows), axis.size)
    return _with_rows(anchor, whole, parameter.shape[0])


def _reduced(
    node: Node, parameter: GraphParameter, anchor: Node, mesh: MeshContext, *, mean: bool, shared: bool
) -> Node:
    """Reduce a gradient over the data ranks. It is `shared` if an input or output has its memory too."""
    run = partial(_collective, anchor, NodePlace("backward", parameter.unit))
    local = local_part(parameter.parameter)
    if shared or node.meta["val"].dtype != local.dtype or not node.meta["val"].is_contiguous():
        node = add_before(anchor, TO_COPY, node, dtype=local.dtype, memory_format=torch.contiguous_format)
    if parameter.sharded:
        axis = mesh.dp_shard
        padded = _with_rows(anchor, node, rows_per_shard(parameter.shape[0], axis) * axis.size)
        node = run(axis, SCATTER, padded, "sum", axis.size)
    if (replicas := mesh.dp_replicate if parameter.sharded else mesh.dp_cp).size > 1:
        node = run(replicas, REDUCE, node, "sum")
    if parameter.sharded:
        node = _with_rows(anchor, node, len(local))
    return (
        add_before(anchor, aten.div.Scalar, node, mesh.dp_cp.size) if mean and mesh.dp_cp.size > 1 else node
    )


def _collective(anchor: Node, carries: NodePlace, axis: Axis, op: Any, *args: Any) -> Node:
    assert axis.group
    launch = add_before(anchor, op, *args, axis.group.group_name)
    launch.meta["carries"] = carries
    return add_before(anchor, WAIT, launch)


def _with_rows(anchor: Node, node: Node, rows: int) -> Node:
    """Slice or zero-pad a tensor to `rows`, since collectives need equal shards."""
    shape = node.meta["val"].shape
    if shape[0] < rows:
        padding = [0] * (2 * len(shape) - 1) + [rows - shape[0]]
        return add_before(anchor, aten.constant_pad_nd.default, node, padding)
    return node if shape[0] == rows else add_before(anchor, aten.slice.Tensor, node, 0, 0, rows)
