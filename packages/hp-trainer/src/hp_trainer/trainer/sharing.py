"""What `data.share_prefixes` means for packing."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import torch

from hp_data import Packing, Sample, pack
from hp_mesh import traits_of
from hp_models import ModelWithLoss
from hp_trainer.config.schema import Config

# A shorter run of common tokens saves less than attention spends on one more range.
_PAYS_FROM = 16
# There, any sharing costs each layer further launches and a merge in fp32, so this share must be saved.
_PAYS_ON_AN_ACCELERATOR = 0.1
# Micro-batches grow until they compute no more than this times the fewest tokens.
_NEAR_ENOUGH = 1.1
GROWTH = (1, 1.25, 1.5, 2, 3, 4)
# Of a larger step, `auto` looks at only so many.
RECORDS_TRIED = 512


def shortest_shared_run(config: Config) -> int:
    """Return the fewest common tokens that are computed once, where prefixes are shared at all."""
    return 1 if config.data.share_prefixes is True else _PAYS_FROM


def min_shared(config: Config, model: ModelWithLoss) -> int | None:
    """Return `Packing.min_shared` for this model, which is None if nothing is shared."""
    return shortest_shared_run(config) if config.data.share_prefixes and not model.unshared else None


def sharing_pays(
    samples: Sequence[Sample], packing: Packing, config: Config, device: torch.device, replayed: int = 0
) -> bool:
    """Return whether a step should share its prefixes. Ranks with the same samples agree.

    A step of up to `replayed` tokens waits for the host, and sharing would keep it from a CUDA graph.
    """
    if not packing.min_shared or config.data.share_prefixes is True or traits_of(device).is_host:
        return True
    if sum(map(len, samples)) <= replayed:
        return False
    tried = samples[:RECORDS_TRIED]
    saved = sum(int(batch.shared.sum()) for batch in pack(tried, packing))
    return saved >= _PAYS_ON_AN_ACCELERATOR * sum(map(len, tried))


def tokens_to_share(
    steps: Sequence[Sequence[Sample]], least: int, media_tokens: Collection[int], ranks: int, usual: int
) -> int:
    """Return the `usual` size of a micro-batch, or a larger one if these steps then compute much less."""
    packing = Packing(min_shared=least, media_tokens=media_tokens)

    @cache
    def computed(most: int) -> int:
        batches = (pack(step, replace(packing, max_tokens=most), ranks=ranks) for step in steps)
        return sum(len(batch.input_ids) for some in batches for batch in some)

    longest = max(len(sample) for step in steps for sample in step)
    sizes = [usual, *(int(max(usual, longest) * factor) for factor in GROWTH)]
    enough = _NEAR_ENOUGH * computed(sizes[-1])
    return next(most for most in sizes if computed(most) <= enough)
