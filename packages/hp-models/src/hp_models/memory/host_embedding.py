"""A frozen embedding that stays on the host. Only the rows that a micro-batch uses go to the device."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from hp_parallel import replace_forward


def keep_on_host(embedding: Any) -> None:
    """Make the embedding's weight a plain tensor, which no layout moves or shards. The loader replaces it."""
    weight = embedding.weight
    del embedding.weight
    embedding.weight = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
    replace_forward(embedding, _look_up)


def _look_up(embedding: Any, input: Tensor) -> Tensor:
    """Run the family's own forward, which may scale the rows, on a table of just these rows."""
    small: nn.Module = copy.copy(embedding)
    rows = embedding.weight.index_select(0, input.flatten().cpu()).to(input.device)
    vars(small).update(weight=rows, padding_idx=None)
    out: Tensor = type(embedding).forward(
        small, torch.arange(len(rows), device=input.device).view(input.shape)
    )
    return out
