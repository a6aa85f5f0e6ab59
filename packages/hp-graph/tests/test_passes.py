from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from toy import ADAM, Toy, batch, loss_of, trained_plainly

from hp_graph import CaptureError, GraphCompiler, GraphParallelPlan, GraphTrainer, PassConfig, summarize
from hp_mesh import Layout, MeshContext
from hp_testkit.ranks import run_ranks

OPS = torch.ops._c10d_functional


def train_three_steps(settings, tp, marks):
    model, mesh, plan = Toy(), None, GraphParallelPlan()
    if tp > 1:
        mesh = MeshContext(Layout.fit(dist.get_world_size(), tp=tp), torch.device("cpu"))
        styles = {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()}
        parallelize_module(model, mesh.sub_mesh(mesh.tp), styles)
    for mark in marks:
        plan.fsdp_mark(mark)
    config = PassConfig(**{"inductor_mode": "off"} | settings)
    trainer = GraphTrainer(
        model, loss_of, config, plan, optimizer_config=ADAM | {"grad_clip": 0.1}, mesh_context=mesh
    )
    trainer.train(batch(10 * step + dist.get_rank() // tp) for step in range(3))
    state = model.state_dict()
    spread = {name for name, value in state.items() if isinstance(value, DTensor)}
    return {name: value.full_tensor() if name in spread else value for name, value in state.items()}, spread


@pytest.mark.parametrize(
    ("ranks", "settings", "tp", "marks"),
    [
        (2, {"dp_mode": "ddp"}, 1, []),
        (3, {}, 1, []),
        (3, {"fsdp_bucketing": False, "ac_mode": "full"}, 1, []),
        (2, {"enable_overlap": False, "fsdp_reshard_after_forward": False}, 1, ["layers.1"]),
        (4, {"dp_mode": "hsdp", "fsdp_degree": 2, "ac_mode": "selective"}, 1, []),
        (4, {}, 2, []),
        pytest.param(4, {"fsdp_enabled": False}, 2, [], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_layout_trains_like_one_device(ranks, settings, tp, marks):
    expected = trained_plainly(
        [[batch(10 * step + rank) for rank in range(ranks // tp)] for step in range(3)], 0.1
    )
    for found, spread in run_ranks(ranks, train_three_steps, settings, tp, marks):
        torch.testing.assert_close(found, expected)
        assert not marks or spread == {name for name in expected if name.startswith("layers.1.")}


def placements():
    ours, theirs = Toy().layers, Toy().layers
    compiler = GraphCompiler(ours, loss_of, trainer_config=SimpleNamespace(dp_shard_size=2, tp_size=1))
    fully_shard(theirs[1], mesh=compiler.mesh.fsdp_mesh)
    return [
        {
            name: (p.placements, p.device_mesh.mesh.tolist(), p.to_local().tolist())
            for name, p in m[1].named_parameters()
        }
        for m in (ours, theirs)
    ]


def test_parameters_are_held_as_fsdp2_holds_them():
    for ours, theirs in run_ranks(4, placements):
        assert ours == theirs


def read_graph(settings, rows):
    compiler = GraphCompiler(Toy(6), loss_of, PassConfig(inductor_mode="off", **settings))
    compiler.compile(**batch(0, rows, 3))
    nodes, hidden = list(compiler.graph.graph.nodes), {}
    for at, node in enumerate(nodes):
        if node.target in (OPS.all_gather_into_tensor.default, OPS.reduce_scatter_tensor.default):
            between = nodes[at : nodes.index(*node.users)]
            busy = any("mm" in str(other.target) for other in between)
            hidden[node.target._opname] = hidden.get(node.target._opname, 0) + busy
    return summarize(compiler.graph), hidden


def graphs(key, values, rows=2, **others):
    return [run_ranks(2, read_graph, {key: value} | others, rows)[0] for value in values]


def test_bucketing_lowers_the_number_of_collectives_and_not_their_bytes():
    (apart, _), (joined, _) = graphs("fsdp_bucketing", [False, True])
    # One for each block and phase, and one for what lies outside the blocks.
    assert joined.collectives == {"all_gather_into_tensor": 13, "reduce_scatter_tensor": 7, "all_reduce": 1}
    assert apart.collectives.total() > 5 * joined.collectives.total()
    assert apart.collective_bytes == joined.collective_bytes


def test_overlap_puts_compute_between_a_collective_and_its_wait():
    (_, serial), (_, hidden) = graphs("enable_overlap", [False, True])
    assert not any(serial.values())
    assert hidden["all_gather_into_tensor"] >= 10 and hidden["reduce_scatter_tensor"] >= 5


def test_resharding_lowers_the_peak_of_live_bytes():
    (kept, _), (freed, _) = graphs("fsdp_reshard_after_forward", [False, True], enable_overlap=False)
    assert freed.peak_live_bytes < kept.peak_live_bytes
    assert freed.collectives.total() == kept.collectives.total() + 6


def test_recomputation_lowers_the_peak_of_live_bytes():
    none, selective, full = (
        s.peak_live_bytes for s, _ in graphs("ac_mode", ["none", "selective", "full"], rows=500)
    )
    assert full < selective < none and full < 0.6 * none


def take_another_branch():
    def function(model, x, index):
        return model[index](x).sum()

    model = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
    with pytest.raises(CaptureError, match="the ranks' graphs use different parameters"):
        GraphCompiler(model, function, PassConfig(inductor_mode="off")).forward_backward(
            x=torch.ones(4), index=dist.get_rank()
        )


def test_ranks_whose_graphs_differ_are_stopped():
    run_ranks(2, take_another_branch)
