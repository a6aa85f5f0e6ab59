"""Measures one rank's gradients and losses, before any reduction hides where a fault began."""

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
    """Measures gradient norms, NaNs and infinities without changing or keeping the gradients.

    Call `add` for each parameter's gradient, then `measure`. `target` holds regexes that choose the
    parameters whose own norm is reported; `invert` chooses the others.
    """

    def __init__(self, target: Sequence[str] = (".*",), *, invert: bool = False) -> None:
        self._patterns, self._invert = [re.compile(pattern) for pattern in target], invert
        self._taken: dict[str, Tensor] = {}
        self.norms: dict[str, float] = {}  # of every parameter, at the last `measure`

    def chooses(self, name: str) -> bool:
        """Return whether the parameter's own norm is reported."""
        return any(pattern.search(name) for pattern in self._patterns) != self._invert

    def add(self, name: str, gradient: "Tensor") -> None:
        """Take the statistics of one parameter's local gradient."""
        import torch

        flat = gradient.detach().flatten()
        if flat.is_cpu:
            squares = torch.stack([(part := piece.float()).dot(part) for piece in flat.split(_PIECE)]).sum()
        else:
            squares = torch.linalg.vector_norm(flat, dtype=torch.float32).square()
        # Only a CPU skips the counts, since reading the sum would synchronize an accelerator.
        clean = flat.is_cpu and math.isfinite(squares)
        counts = [squares.new_zeros(())] * 2 if clean else [flat.isnan().sum(), flat.isinf().sum()]
        self._taken[name] = torch.stack([squares, *counts])

    def measure(self, losses: Sequence[float] = ()) -> dict[str, float]:
        """Return the statistics by tag, and start afresh. `losses` are those of this rank's micro-batches."""
        import torch

        taken, self._taken = self._taken, {}
        device = next((row.device for row in taken.values()), None)
        rows = torch.stack([row.to(device) for row in taken.values()]).tolist() if taken else []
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
    """Return load metrics from the token counts [layer][expert]. An imbalance of 1 is an even load."""
    found = {}
    for layer, tokens in enumerate(counts):
        total = sum(tokens) or 1
        found[f"moe/imbalance/{layer}"] = max(tokens) * len(tokens) / total
        found[f"moe/idle_experts/{layer}"] = float(sum(not count for count in tokens))
        found |= {f"moe/load/{layer}/{expert}": count / total for expert, count in enumerate(tokens)}
    return found
