"""Which passes run, and on which modules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from os import PathLike
from typing import Literal, Protocol, Self

import torch
from torch import nn
from torch.fx import GraphModule

Pass = Callable[[GraphModule], GraphModule]
_CHOICES = {
    "dp_mode": ("fsdp", "ddp", "hsdp"),
    "ac_mode": ("none", "selective", "full"),
    "inductor_mode": ("off", "default", "max-autotune"),
    "gradient_reduction": ("mean", "sum"),
}


class TrainerConfig(Protocol):
    """Any object with these layout sizes, such as another trainer's config."""

    @property
    def dp_shard_size(self) -> int | None: ...

    @property
    def tp_size(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class PassConfig:
    """Says which passes run on a captured graph, and with which settings."""

    dp_mode: Literal["fsdp", "ddp", "hsdp"] = "fsdp"
    fsdp_enabled: bool = True  # False means the same as dp_mode="ddp".
    # This many ranks share one copy. None takes the mesh's number, else all ranks, or in hsdp a machine's.
    fsdp_degree: int | None = None
    fsdp_reshard_after_forward: bool = True
    fsdp_bucketing: bool = True
    enable_overlap: bool = True
    ac_mode: Literal["none", "selective", "full"] = "none"
    inductor_mode: Literal["off", "default", "max-autotune"] = "default"
    gradient_reduction: Literal["mean", "sum"] = "mean"
    # Parameters compute in this type, unless `hp_parallel.keep_in_fp32` marks them. Gradients keep their own.
    compute_dtype: torch.dtype | None = None
    extra_passes: Sequence[Pass] = ()  # These run last before Inductor.
    dump_dir: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            if getattr(self, key) not in choices:
                raise ValueError(f"{key}={getattr(self, key)!r} is unknown.\nUse {', '.join(choices)}.")
        if self.replicates and (self.fsdp_degree or 1) > 1:
            raise ValueError(
                f"fsdp_degree={self.fsdp_degree} shards, and dp_mode=ddp or fsdp_enabled=false does not.\n"
                "Keep one."
            )

    @property
    def replicates(self) -> bool:
        """Return whether every rank holds all parameters, as in DDP."""
        return self.dp_mode == "ddp" or not self.fsdp_enabled


class GraphParallelPlan:
    """Names the modules to shard; other parameters are replicated. With no mark, all are sharded."""

    def __init__(self) -> None:
        self._patterns: list[str] = []

    def fsdp_mark(self, name: str) -> Self:
        """Mark one module, by its name in `named_modules`."""
        return self.fsdp_mark_pattern("".join(f"[{c}]" if c in "*?[" else c for c in name))

    def fsdp_mark_pattern(self, pattern: str) -> Self:
        """Mark the modules whose names match a wildcard pattern, such as `layers.*`."""
        self._patterns.append(pattern)
        return self

    def marked(self, model: nn.Module) -> list[str]:
        """Return the names of the marked modules, or raise ValueError if a mark matches none."""
        names = [name for name, _ in model.named_modules()]
        for pattern in self._patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise ValueError(
                    f"the plan's {pattern!r} matches no module.\nThey are like {', '.join(names[1:4])}."
                )
        return [name for name in names if any(fnmatchcase(name, p) for p in self._patterns or [""])]
