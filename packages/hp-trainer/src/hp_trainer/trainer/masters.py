"""The master weights' first values, rounded or dithered so that bf16 hides no small update."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from hp_models import PretrainedLoader, dither
from hp_parallel import Weights, fp32_parameters
from hp_trainer.trainer.model.spec import ParallelModelSpec


class InitialWeights(Protocol):
    """It calls `assign(name, whole tensor)` with the initial value of each wanted parameter."""

    def __call__(self, assign: Callable[[str, Tensor], None], *, wanted: Callable[[str], bool]) -> None: ...


def pretrained(spec: ParallelModelSpec, loader: PretrainedLoader, *, lazily: bool = True) -> InitialWeights:
    """Return the source's weights, with seeded ones for what the source lacks, such as an adapter.

    If they come `lazily`, they may only be sliced.
    """
    return partial(spec.model.load, loader, seed=spec.config.training.seed, lazily=lazily)


class Masters:
    """Make it before the model is laid out.

    Attributes:
        rounded: The parameters that the optimizer rounds stochastically, since they have no fp32 master.
        dithered: The source's weights whose fp32 masters hold `hp_models.dither`'s offsets.
    """

    def __init__(self, spec: ParallelModelSpec, from_source: InitialWeights) -> None:
        self._from_source, in_bf16 = from_source, _trained_in_bf16(spec)
        self.rounded = set(in_bf16 if spec.parallel.master_dtype == torch.bfloat16 else ())
        # New weights begin between bf16's points anyway.
        is_plain = self.rounded or spec.model.adapter or spec.config.model.from_scratch
        in_source = set() if is_plain else {name for name, _ in spec.as_in_source.named_parameters()}
        self.dithered = self._to_dither = [name for name in in_bf16 if name in in_source]

    def initial(
        self, weights: Weights, wanted: Callable[[str], bool], into: Mapping[str, Tensor] | None = None
    ) -> None:
        """Give this rank's shards of each wanted parameter, or their like in `into`, their first values."""

        def assign(name: str, whole: Tensor) -> None:
            for shard, part in weights.parts_of(name, whole, into[name] if into else None):
                part = part.bfloat16() if name in self.rounded else part  # FSDP holds even these in fp32.
                shard.values.copy_(
                    dither(name, part, shard.offsets, whole.shape) if name in self._to_dither else part
                )

        self._from_source(assign, wanted=wanted)

    def restored(self, weights: Weights, dithered: list[str] | None) -> None:
        """Follow a checkpoint with these `dithered` weights, or with None a return to the initial ones."""

        def subtract(name: str, initial: Tensor) -> None:
            for shard, part in weights.parts_of(name, initial):
                added = dither(name, part, shard.offsets, initial.shape) - part
                shard.values.sub_(added.to(shard.values.device))

        self.dithered = dithered if dithered is not None and self._to_dither else self._to_dither
        if dithered and not self._to_dither:  # It was saved in another precision.
            self._from_source(subtract, wanted=(weights.trainable.keys() & dithered).__contains__)


def _trained_in_bf16(spec: ParallelModelSpec) -> list[str]:
    if spec.parallel.compute_dtype != torch.bfloat16:
        return []
    in_fp32 = fp32_parameters(spec.model)
    return [name for name, p in spec.model.model.named_parameters() if p.requires_grad and p not in in_fp32]
