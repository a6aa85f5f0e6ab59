"""TP ranks are seeded alike. They must draw one mask for one activation, and different ones for shards."""

import pytest
import torch
from own_model import Mlp
from torch import nn

from hp_mesh import Layout, MeshContext, local_part
from hp_parallel import ParallelConfig, attend, derive_plan, distribute, document_ranges, stack_experts
from hp_testkit.ranks import run_ranks

DRAWN = {}


class Dropout(nn.Dropout):
    """Notes each mask under its name."""

    def __init__(self, name):
        super().__init__(0.5)
        self.name = name

    def forward(self, x):
        mask = super().forward(torch.ones_like(x))
        DRAWN.setdefault(self.name, []).append(mask.flatten()[:64].tolist())
        return x * mask


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_dim, self.attention_dropout = 4, 0.5
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(16, 16) for _ in range(4))
        self.latent = nn.Sequential(Dropout("latent"), nn.Linear(16, 16))
        self.before, self.after = Dropout("before attention"), Dropout("after attention")

    def forward(self, x):
        x = self.before(x)
        q, k, v = (h[0].unflatten(-1, (-1, 4)) for h in (self.wq(x), self.wk(self.latent(x)), self.wv(x)))
        ranges, ones = document_ranges(torch.tensor([0, len(q)])), torch.ones_like(q)
        DRAWN.setdefault("heads", []).append(attend(ones, ones, ones, ranges, dropout=0.5).tolist())
        return self.after(self.wo(attend(q, k, v, ranges, dropout=self.attention_dropout).flatten(1)[None]))


class DroppingMlp(Mlp):
    def __init__(self, name):
        super().__init__(8)
        self.dropout = Dropout(name)

    def forward(self, x):
        return self.fc2(self.dropout(self.fc1(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp, self.residual = Attention(), DroppingMlp("features"), Dropout("residual")
        self.experts = stack_experts([DroppingMlp("experts") for _ in range(2)])

    def forward(self, x):
        x = x + self.residual(self.attention(x))
        x = x + self.mlp(x)
        chosen = torch.tensor([[0, 1]] * x.shape[1])
        return x + self.experts(x[0], chosen, torch.ones(chosen.shape))


def one_step(tp, sequence_parallel, checkpointing, *, parallel=True):
    """Return the masks, the gradients and the generator's state after the step."""
    torch.manual_seed(0)
    DRAWN.clear()
    model = nn.Sequential(Block(), Block(), Dropout("outside"))
    if parallel:
        mesh, blocks = MeshContext(Layout.fit(tp, tp=tp), torch.device("cpu")), list(model[:2])
        styles = {"w[qkv]": "colwise", "wo": "rowwise", "latent": "replicate"} if tp > 1 else {}
        plan = derive_plan(model, blocks, mesh.layout, overrides=styles, sequence_parallel=sequence_parallel)
        config = ParallelConfig(activation_checkpointing=checkpointing)
        weights = distribute(model, blocks, mesh, config, plan=plan)
        weights.before_micro_batch(last=True)
    model(torch.randn(1, 8, 16)).square().sum().backward()
    if parallel:
        weights.finish_gradients()
    named = weights.trainable if parallel else dict(model.named_parameters())
    return dict(DRAWN), {name: local_part(p.grad) for name, p in named.items()}, torch.get_rng_state()


def all_steps():
    return {sp: [one_step(2, sp, mode) for mode in ("none", "selective", "full")] for sp in (False, True)}


def test_masks_differ_between_tp_ranks_exactly_where_they_hold_shards():
    first, second = run_ranks(2, all_steps)
    for sequence_parallel in (False, True):
        (masks, _, state), (other_masks, _, other_state) = (r[sequence_parallel][0] for r in (first, second))
        sharded = {"heads", "features", "experts"}
        if sequence_parallel:
            sharded |= {"after attention", "residual"}
        assert len(masks) == 8 and {name for name in masks if masks[name] != other_masks[name]} == sharded
        # No mask is drawn twice: not in another layer, and for a shard not on another rank.
        drawn = [mask for name in masks for mask in masks[name]]
        drawn += [mask for name in sharded for mask in other_masks[name]]
        assert len(set(map(str, drawn))) == len(drawn) and torch.equal(state, other_state)
        for plain, *checkpointed in (first[sequence_parallel], second[sequence_parallel]):
            for step in checkpointed:
                torch.testing.assert_close(step[1:], plain[1:])


def test_without_tp_the_masks_are_the_plain_modules():
    found, expected = one_step(1, False, "none"), one_step(1, False, "none", parallel=False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def ask_for_a_graph():
    mesh = MeshContext(Layout.fit(2, tp=2), torch.device("cpu"))
    for said, options in {
        "masks repeat across TP ranks": {"shard": lambda: None},
        "not compiled under TP": {"config": ParallelConfig(compile_blocks=True)},
    }.items():
        model = nn.Sequential(DroppingMlp("features"))
        with pytest.warns(UserWarning, match=said):
            distribute(model, list(model), mesh, **options)


def test_what_cannot_switch_generators_says_so():
    run_ranks(2, ask_for_a_graph)
