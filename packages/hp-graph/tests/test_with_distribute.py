"""A GraphCompiler as the `shard` of hp-parallel's `distribute`."""

import torch
import torch.distributed as dist
from torch import nn

from hp_graph import GraphCompiler, PassConfig
from hp_mesh import Layout, MeshContext
from hp_parallel import ParallelConfig, distribute, keep_in_fp32
from hp_testkit.ranks import run_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return x + self.fc2(self.fc1(x).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(Block())
        self.gate, self.shift = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8), False)
        self.scale = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.layers(x.to(self.scale.dtype) * self.scale).float() * self.gate + self.shift


def train_fn(model, x):
    return model(x).square().sum(), {name: p.detach() for name, p in model.named_parameters(recurse=False)}


def laid_out(dtype, **sizes):
    mesh, model = MeshContext(Layout.fit(dist.get_world_size(), **sizes), torch.device("cpu")), Model()
    keep_in_fp32(model, "gate")
    keep_in_fp32(model, "shift")
    passes, made = PassConfig(inductor_mode="off", gradient_reduction="sum", compute_dtype=dtype), []
    weights = distribute(
        model,
        list(model.layers),
        mesh,
        ParallelConfig(compute_dtype=dtype),
        shard=lambda: made.append(GraphCompiler(model, train_fn, passes, mesh_context=mesh)),
    )
    return mesh, weights, made[0]


def check():
    plain, rounds = Model(), torch.randn(2, 2, 3, 8)
    seen = laid_out(torch.bfloat16)[2].forward_backward(x=rounds[0, 0])[1]
    expected = {"gate": plain.gate, "shift": plain.shift, "scale": plain.scale.bfloat16()}
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)

    train_fn(plain, rounds)[0].backward()
    for sizes in ({}, {"tp": 2}):
        mesh, weights, compiler = laid_out(torch.float32, **sizes)
        for batches in rounds:
            weights.before_micro_batch(last=True)
            compiler.forward_backward(x=batches.chunk(mesh.dp.size)[mesh.dp.rank])
            weights.finish_gradients()
        torch.testing.assert_close(
            {name: weights.gather(name, gradient=True) for name in weights.shapes},
            {name: p.grad for name, p in plain.named_parameters() if p.requires_grad},
            atol=1e-4,
            rtol=1e-5,
        )


def test_marked_parameters_stay_in_fp32_and_rounds_add_up():
    run_ranks(2, check)
