"""Several rounds of micro-batches, each ended by `finish_gradients`, come before one update."""

import pytest
import torch
from own_model import Model, loss_of
from torch import nn

from hp_kernels import gradient_sum
from hp_mesh import Layout, MeshContext, local_part
from hp_parallel import ParallelConfig, Pipeline, derive_plan, distribute, keep_in_fp32
from hp_testkit.ranks import run_ranks


class NormInFp32(nn.LayerNorm):
    def forward(self, x):
        assert self.weight.dtype == torch.float32
        return super().forward(x.float()).to(x.dtype)


def check_rounds(sizes, planning, settings):
    mesh = MeshContext(Layout.fit(torch.distributed.get_world_size(), **sizes), torch.device("cpu"))
    config = ParallelConfig(check_runtime=True, **settings)
    model, plain = Model(), Model()
    for each in (model, plain):
        each.layers[0].norm = NormInFp32(16)
    keep_in_fp32(model, "layers.0.norm.weight")
    keep_in_fp32(model, "layers.0.norm.bias")
    rounds = torch.randint(13, (3, mesh.dp_cp.size, 2, 3, 6))
    blocks = list(model.layers)
    plan = derive_plan(model, blocks, mesh.layout, first=["embed"], last=["head"], **planning)
    weights = distribute(model, blocks, mesh, config, plan=plan)
    pipeline = Pipeline(model, blocks, weights, plan, mesh) if plan.stages else None

    def run(batches):
        """Return the losses, which only a pipeline's last stage has."""
        losses = []

        def forward(index):
            if weights.sums and torch.is_grad_enabled():
                assert all(map(gradient_sum, model.parameters()))
            out = model(batches[index])
            if out.shape[-1] == 13:
                losses.append(out := loss_of(out, batches[index]).float())
            return out

        if pipeline:
            pipeline.step(forward, len(batches), torch.empty(3, 6, 16, dtype=config.compute_dtype))
        for index in range(0 if pipeline else len(batches)):
            if torch.is_grad_enabled():
                weights.before_micro_batch(last=index == len(batches) - 1)
                forward(index).backward()
            else:
                forward(index)
        return [loss.item() for loss in losses]

    def gradients():
        return {name: weights.gather(name, gradient=True) for name in weights.shapes}

    @torch.no_grad()
    def evaluate_with_zeros_swapped_in():
        before = run(rounds[0, 0])
        values = [local_part(parameter) for parameter in weights.trainable.values()]
        kept = [value.clone() for value in values]
        torch._foreach_zero_(values)
        weights.refresh()
        uniform = 15 * torch.tensor(13.0).log().item()
        assert run(rounds[0, 0]) == pytest.approx([uniform] * len(before), rel=0.02)
        torch._foreach_copy_(values, kept)
        weights.refresh()
        assert run(rounds[0, 0]) == before

    # Where ranks need not run in step, the first and then the last sits a round out.
    idle = set() if weights.in_lockstep or mesh.dp_cp.size == 1 else {(1, 0), (2, mesh.dp_cp.size - 1)}
    alone = []
    for together in (False, True):
        for number, batches in enumerate(rounds):
            if (number, mesh.dp_cp.rank) not in idle:
                run(batches[mesh.dp_cp.rank])
            weights.finish_gradients()
            if not together:
                alone.append(gradients())
                weights.after_update()
            elif number:
                evaluate_with_zeros_swapped_in()
                if number == 1:
                    weights.finish_gradients()  # a round with no micro-batch on any rank

    expected = {name: sum(one[name] for one in alone) for name in weights.shapes}
    torch.testing.assert_close(gradients(), expected, atol=1e-4, rtol=1e-5)
    # The optimizer updates every copy, and `gather` reads only the owner's.
    for name, parameter in weights.trainable.items():
        for shard in weights.pieces(name, parameter.grad):
            torch.testing.assert_close(shard.values, shard.of(expected[name]), atol=1e-4, rtol=1e-5)
    if config.compute_dtype == torch.float32:
        ids = torch.cat(
            [rounds[n, r] for n in range(3) for r in range(mesh.dp_cp.size) if (n, r) not in idle]
        )
        loss_of(plain(ids.flatten(0, 1)), ids.flatten(0, 1)).backward()
        oracle = {name: parameter.grad for name, parameter in plain.named_parameters()}
        torch.testing.assert_close(gradients(), oracle, atol=1e-3, rtol=1e-4)


def check_all(cases):
    for case in cases:
        try:
            check_rounds(*case)
        except Exception as error:
            raise AssertionError(f"{case}: {error}") from error


BF16 = {"compute_dtype": torch.bfloat16}
USUAL = [
    ({"dp_shard": 1}, {}, BF16),
    ({}, {}, BF16 | {"reshard_after_forward": False}),
    ({"tp": 2}, {"sequence_parallel": True}, {"cpu_offload": True}),
    ({"pp": 2}, {"schedule": "zero_bubble"}, {"cpu_offload": True}),
    ({"pp": 2}, {}, {}),
]
ON_TWO = [
    ({"dp_shard": 1}, {}, {}),
    ({"cp": 2, "dp_shard": 1}, {}, {}),
    ({"tp": 2}, {}, BF16),
    ({"ep": 2, "dp_shard": 1}, {}, {}),
    ({"pp": 2}, {"schedule": "interleaved"}, BF16),
    ({"pp": 2}, {"schedule": "zero_bubble"}, {}),
]
ON_FOUR = [
    ({"dp_shard": 2}, {}, {"reduce_once": True}),
    ({"dp_shard": 2, "cp": 2}, {}, BF16 | {"activation_checkpointing": "full"}),
    ({"tp": 2}, {}, BF16),
    ({"tp": 2, "ep": 2}, {"sequence_parallel": True}, {}),
    ({"pp": 2}, {"schedule": "zero_bubble"}, BF16),
    ({"pp": 2}, {}, {}),
    ({"pp": 2, "tp": 2}, {}, {}),
]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        pytest.param(2, USUAL, id="usual"),
        pytest.param(2, ON_TWO, id="two", marks=pytest.mark.slow),
        pytest.param(4, ON_FOUR, id="four", marks=pytest.mark.slow),
    ],
)
def test_rounds_before_one_update_leave_the_sum_of_their_gradients(ranks, cases):
    run_ranks(ranks, check_all, cases)
