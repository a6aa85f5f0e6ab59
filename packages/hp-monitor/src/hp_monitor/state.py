"""One rank's gradients and losses, before any reduction hides where a fault began."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# A CPU sums a long fp32 vector nearly in order, which loses digits; short pieces do not.
_PIECE = 1 << 18


class StateMonitor:
    """Call `add` for each parameter's gradient, then `measure`. Nothing is changed, or kept.

    `target` holds regexes that choose the parameters with a norm of their own; `invert` chooses the others.
    """

    def __init__(self, target: Sequence[str] = (".*",), *, invert: bool = False) -> None:
        self._patterns, self._invert = [re.compile(pattern) for pattern in target], invert
        self._taken: dict[str, Tensor] = {}
        self.norms: dict[str, float] = {}  # of every parameter, at the last `measure`

    def chooses(self, name: str) -> bool:
        return any(pattern.search(name) for pattern in self._patterns) != self._invert

    def add(self, name: str, gradient: "Tensor") -> None:
        import torch

        flat = gradient.detach().flatten()
        if flat.is_cpu:
            squares = torch.stack([(part := piece.float()).dot(part) for piece in flat.split(_PIECE)]).sum()
        else:
            squares = torch.linalg.vector_norm(flat, dtype=torch.float32).square()
        # Looking first would make an accelerator wait.
        clean = flat.is_cpu and math.isfinite(squares)
        counts = [squares.new_zeros(())] * 2 if clean else [flat.isnan().sum(), flat.isinf().sum()]
        self._taken[name] = torch.stack([squares, *counts])

    def measure(self, losses: Sequence[float] = ()) -> dict[str, float]:
        """By tag. `losses` are those of this rank's micro-batches."""
        import torch

        taken, self._taken = self._taken, {}
        rows = (
            torch.stack([row.to(next(iter(taken.values())).device) for row in taken.values()]).tolist()
            if taken
            else []
        )
        self.norms = {name: math.sqrt(row[0]) for name, row in zip(taken, rows, strict=True)}
        found = {"loss/device_accum_local_loss": fmean(losses)} if losses else {}
        if rows:
            squares, nans, infs = map(sum, zip(*rows, strict=True))
            found |= {
                "grad/device_local_norm": math.sqrt(squares),
                "grad/device_nan_count": nans,
                "grad/device_inf_count": infs,
            }
        return found | {
            f"grad/local_norm/{name}": norm for name, norm in self.norms.items() if self.chooses(name)
        }


def expert_metrics(counts: Sequence[Sequence[float]]) -> dict[str, float]:
    """From each MoE layer's tokens for each expert. An imbalance of 1 is an even load."""
    found = {}
    for layer, tokens in enumerate(counts):
        total = sum(tokens) or 1
        found[f"moe/imbalance/{layer}"] = max(tokens) * len(tokens) / total
        found[f"moe/idle_experts/{layer}"] = float(sum(not count for count in tokens))
        found |= {f"moe/load/{layer}/{expert}": count / total for expert, count in enumerate(tokens)}
    return found
