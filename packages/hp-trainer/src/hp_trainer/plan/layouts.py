"""The layouts worth a look, as overrides of the keys that the user has left open."""

import math
from collections.abc import Iterator
from itertools import product

from hp_models import ModelWithLoss
from hp_trainer.config.reading import Overrides
from hp_trainer.config.schema import Config
from hp_trainer.plan.machines import NODE

_AXES = ("tp_size", "cp_size", "pp_size", "ep_size")


def fewest_ranks(config: Config) -> int:
    """Return the fewest ranks that the config's own parallel sizes divide."""
    sizes, fsdp = config.accelerator, config.fsdp_config
    dense = sizes.tp_size * math.lcm(sizes.cp_size, config.dp_shard_size or 1)
    return sizes.pp_size * math.lcm(dense, sizes.ep_size * (fsdp.edp_shard_size or 1))


def layouts(config: Config, model: ModelWithLoss, ranks: int) -> Iterator[Overrides]:
    """Yield the layouts to try, starting with the config's own. Some will not suit the model."""
    sizes = config.accelerator
    # Only real ranks can show that a model off the fast path bears being split.
    open_axes = [] if model.path.note else [axis for axis in _AXES if axis not in sizes.model_fields_set]
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    choices = [
        [n for n in divisors if n <= (max(model.routers.experts, 1) if axis == "ep_size" else NODE)]
        for axis in open_axes
    ]
    for chosen in product(*choices):
        split = {axis: n for axis, n in zip(open_axes, chosen, strict=True) if n > 1}
        tp, cp, pp = (split.get(axis, getattr(sizes, axis)) for axis in _AXES[:3])
        if split and (len(split) > 2 or {"cp_size", "pp_size"} <= set(split) or ranks % (tp * cp * pp)):
            continue
        overrides: Overrides = {f"accelerator.{axis}": n for axis, n in split.items()}
        if "tp_size" in split and "sequence_parallel" not in sizes.model_fields_set:
            overrides["accelerator.sequence_parallel"] = True
        yield overrides
        if config.dp_shard_size is None and set(split) <= {"tp_size"}:
            data_ranks = ranks // (tp * pp)
            for shards in sorted({1, max(NODE // tp, 1)}):
                if shards < data_ranks and data_ranks % shards == 0:
                    yield overrides | {"fsdp_config.dp_shard_size": shards}
