"""A small model with tied, uneven, frozen and unused parameters, and its plain training."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH = 23, 10


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.gain, self.dropout = nn.Parameter(torch.tensor([0.5])), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.gain * self.down(self.dropout(F.gelu(self.up(self.norm(x))).tanh()))


class Toy(nn.Module):
    def __init__(self, depth=3, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Block(dropout) for _ in range(depth))
        self.head.weight, self.unused, self.scale = (
            self.embedding.weight,
            nn.Linear(2, 2),
            nn.Parameter(torch.tensor(0.3)),
        )
        self.layers[0].norm.requires_grad_(False)

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x) * self.scale


def loss_of(model, ids):
    logits = model(ids[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()), {"largest": logits.max()}


def batch(seed, rows=3, length=7):
    return {"ids": torch.randint(WORDS, (rows, length), generator=torch.Generator().manual_seed(seed))}


ADAM = {"lr": 0.05, "eps": 0.01}


def trained_plainly(steps, clip):
    """Each step is a list of batches, whose gradients are averaged."""
    model = Toy()
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    for batches in steps:
        (sum(loss_of(model, **inputs)[0] for inputs in batches) / len(batches)).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        optimizer.zero_grad()
    return copy.deepcopy(model.state_dict())


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}
