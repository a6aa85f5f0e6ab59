"""A model that owes nothing to transformers."""

import torch
import torch.nn.functional as F
from torch import nn

from hp_parallel import stack_experts


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_dim = 4
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            w(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for w in (self.wq, self.wk, self.wv)
        )
        return self.wo(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(16, width), nn.Linear(width, 16)

    def forward(self, x):
        return self.fc2(F.gelu(self.fc1(x)))


class Moe(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 4), stack_experts([Mlp(8) for _ in range(4)])
        with torch.no_grad():
            self.router.bias[2:] = -100  # a rank's experts are all idle

    def forward(self, x):
        weights, chosen = self.router(x.flatten(0, 1)).softmax(-1).topk(2)
        return self.experts(x.flatten(0, 1), chosen, weights).view_as(x)


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.attention, self.mlp = nn.LayerNorm(16), Attention(), mlp

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(13, 16, padding_idx=9), nn.Linear(16, 13, bias=False)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(Block(mlp) for mlp in (Mlp(), Moe(), Mlp(), Mlp()))

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def loss_of(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")
