import pytest
import torch
import torch.nn.functional as F
from own_model import Mlp, Model, loss_of

from hp_mesh import Layout, MeshContext
from hp_parallel import (
    Custom,
    ParallelConfig,
    Pipeline,
    Split,
    all_reduce,
    derive_plan,
    distribute,
    stack_experts,
)
from hp_testkit.ranks import run_ranks

CPU = torch.device("cpu")


def own_mlp(module, mesh, x):
    return all_reduce(F.gelu(module.fc1(x)) @ module.fc2.weight.T, mesh.tp) + module.fc2.bias


OWN_MLP = Custom(own_mlp, {"fc1.weight": Split(0), "fc1.bias": Split(0), "fc2.weight": Split(1)})
VOCAB = {"embed": "vocab", "head": "vocab"}


def one_step(sizes, planning, settings):
    mesh = MeshContext(Layout.fit(torch.distributed.get_world_size(), **sizes), CPU)
    model, plain = Model(), Model()
    batches = torch.randint(13, (mesh.dp.size, 2, 3, 6))
    loss_of(plain(batches.flatten(0, 2)), batches.flatten(0, 2)).backward()

    blocks, mine = list(model.layers), batches[mesh.dp.rank]
    plan = derive_plan(model, blocks, mesh.layout, first=["embed"], last=["head"], **planning)
    weights = distribute(model, blocks, mesh, ParallelConfig(check_runtime=True, **settings), plan=plan)
    if plan.stages:

        def run(index):
            out = model(mine[index])
            return loss_of(out, mine[index]) if out.shape[-1] == 13 else out

        Pipeline(model, blocks, weights, plan, mesh).step(run, len(mine), torch.empty(3, 6, 16))
    for index, ids in enumerate(() if plan.stages else mine):
        weights.before_micro_batch(last=index == len(mine) - 1)
        loss_of(model(ids), ids).backward()
    weights.finish_gradients()

    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(
        {n: weights.gather(n, gradient=True) for n in weights.shapes}, expected, atol=1e-3, rtol=1e-4
    )
    torch.testing.assert_close({n: weights.gather(n) for n in weights.shapes}, dict(plain.named_parameters()))
    assert weights.gradient_norm()[0] == pytest.approx(
        torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-5
    )
    return sum(piece.values.numel() for name in weights.trainable for piece in weights.pieces(name))


@pytest.mark.parametrize(
    ("ranks", "sizes", "planning", "settings"),
    [
        (3, {}, {}, {"reduce_once": False}),
        (4, {"dp_shard": 2}, {}, {"reduce_once": True, "reshard_after_forward": False}),
        (4, {"dp_shard": 2}, {}, {"reduce_once": False, "activation_checkpointing": "full"}),
        (2, {"tp": 2}, {"overrides": VOCAB | {"layers.[02].mlp": OWN_MLP}}, {}),
        (4, {"tp": 2, "ep": 2}, {"overrides": VOCAB, "sequence_parallel": True}, {}),
        (
            2,
            {"tp": 2},
            {"overrides": {"attention": "replicate", "layers.0.mlp": OWN_MLP}, "sequence_parallel": True},
            {},
        ),
        (2, {"ep": 2, "dp_shard": 1}, {}, {}),
        (2, {"pp": 2}, {}, {}),
        (4, {"pp": 2, "tp": 2}, {"schedule": "zero_bubble"}, {}),
        (4, {"pp": 2, "ep": 2}, {"schedule": "interleaved"}, {"activation_checkpointing": "selective"}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_plain_module_gets_its_one_process_gradients(ranks, sizes, planning, settings):
    held = run_ranks(ranks, one_step, sizes, planning, settings)
    assert max(held) < sum(parameter.numel() for parameter in Model().parameters())


def unplanned(change):
    model, mesh = Model(), MeshContext(Layout.fit(2), CPU)
    weights = distribute(model, list(model.layers), mesh, ParallelConfig(check_runtime=True))
    ids = torch.randint(13, (2, 6))
    weights.before_micro_batch(last=True)
    getattr(model.layers[2], change)(False)
    loss_of(model(ids), ids).backward()
    weights.finish_gradients()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("set_reshard_after_forward", "layers.2 is still gathered after its forward"),
        ("set_reshard_after_backward", "layers.2 is still gathered after the step"),
        ("set_requires_gradient_sync", "layers.2 were reduced 0 times, not 1"),
    ],
)
def test_the_runtime_check_sees_fsdp_stray_from_the_plan(change, said):
    with pytest.raises(RuntimeError, match=said):
        run_ranks(2, unplanned, change)


@pytest.mark.parametrize("width", [8, 7])
def test_stacked_experts_compute_what_the_list_does(width):
    experts = [Mlp(width) for _ in range(3)]
    tokens, weights, chosen = torch.randn(5, 16), torch.rand(5, 2), torch.tensor([[0, 2]] * 2 + [[2, 0]] * 3)
    expected = [
        sum(w * experts[e](x) for e, w in zip(*row, strict=True))
        for x, *row in zip(tokens, chosen, weights, strict=True)
    ]
    torch.testing.assert_close(stack_experts(experts)(tokens, chosen, weights), torch.stack(expected))
