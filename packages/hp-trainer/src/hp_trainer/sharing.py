"""What `data.share_prefixes` means for a run."""

from dataclasses import replace
from functools import cache
from itertools import islice

from hp_data import Dataset, Packing, Report, Sharing, pack
from hp_models import Stage
from hp_trainer.config.schema import Config

# A shorter run of common tokens saves less than attention spends on one more range.
_PAYS_FROM = 16
# Micro-batches grow until they compute no more than this times the fewest tokens.
_NEAR_ENOUGH = 1.1
_GROWTH, _STEPS_TRIED, _TOKENS_TRIED = (1, 1.25, 1.5, 2, 3, 4), 8, 200_000


def _asked(config: Config) -> int:
    """The shortest run of common tokens to compute once, were sharing on."""
    return 1 if config.data.share_prefixes is True else _PAYS_FROM


def saving(report: Report, config: Config) -> Sharing:
    return report.sharing(config.training.global_batch_size, _asked(config))


def min_shared(config: Config, stage: Stage) -> int | None:
    """As `Packing` takes it."""
    return _asked(config) if config.data.share_prefixes and not stage.unshared else None


def tokens_to_share(config: Config, stage: Stage, dataset: Dataset, ranks: int, usual: int) -> int:
    """The `usual` size of a micro-batch, or a larger one if the first steps then compute much less."""
    least, size = min_shared(config, stage), config.training.global_batch_size
    if not (least and config.data.packing):
        return usual
    steps = list(islice(dataset.first_steps(size, _TOKENS_TRIED), _STEPS_TRIED))
    packing = Packing(min_shared=least, media_tokens=dataset.media_tokens)

    @cache
    def computed(most: int) -> int:
        batches = (pack(step, replace(packing, max_tokens=most), ranks=ranks) for step in steps)
        return sum(len(batch.input_ids) for some in batches for batch in some)

    longest = max(len(sample) for step in steps for sample in step)
    sizes = [usual, *(int(max(usual, longest) * factor) for factor in _GROWTH)]
    enough = _NEAR_ENOUGH * computed(sizes[-1])
    return next(most for most in sizes if computed(most) <= enough)
