"""Which master weights are held in bf16, and which are dithered, so that bf16 hides no small update."""

import torch

from hp_parallel import fp32_parameters
from hp_trainer.trainer.model.spec import ParallelModelSpec


def with_bf16_masters(spec: ParallelModelSpec) -> set[str]:
    """Return the parameters that the optimizer rounds stochastically, since they have no fp32 master."""
    return set(_trained_in_bf16(spec)) if spec.parallel.master_dtype == torch.bfloat16 else set()


def to_dither(spec: ParallelModelSpec) -> list[str]:
    """Return the source's weights that have fp32 masters. New weights begin between bf16's points anyway."""
    if spec.parallel.master_dtype != torch.float32 or spec.model.adapter or spec.config.model.from_scratch:
        return []
    in_source = {name for name, _ in spec.as_in_source.named_parameters()}
    return [name for name in _trained_in_bf16(spec) if name in in_source]


def _trained_in_bf16(spec: ParallelModelSpec) -> list[str]:
    if spec.parallel.compute_dtype != torch.bfloat16:
        return []
    in_fp32 = fp32_parameters(spec.model)
    return [name for name, p in spec.model.model.named_parameters() if p.requires_grad and p not in in_fp32]
