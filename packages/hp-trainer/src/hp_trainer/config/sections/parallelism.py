"""The sections on how the work is spread over ranks."""

# ruff: noqa: RUF012  (pydantic copies defaults)

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator

from hp_trainer.config.values import Auto, Count, Section, Text

_SCHEDULES = {
    "1f1b": "1f1b",
    "interleaved1f1b": "interleaved",
    "zerobubble": "zero_bubble",
    "interleavedzerobubble": "zero_bubble",
}
_SCHEDULE = BeforeValidator(lambda value: _SCHEDULES.get(re.sub("[-_]", "", str(value).lower()), value))


class Accelerator(Section):
    """See [Parallelism](parallelism.md). Data parallelism takes the ranks that these leave."""

    tp_size: Count = 1
    """Tensor parallelism: the ranks that shard each layer's matrices."""
    cp_size: Count = 1
    """Context parallelism: the ranks that shard each sample's tokens."""
    pp_size: Count = 1
    """Pipeline parallelism: the ranks that divide the layers."""
    ep_size: Count = 1
    """Expert parallelism: the ranks that divide the experts."""
    sequence_parallel: bool = False
    """With TP, shard the activations between layers by token too."""
    loss_parallel: bool = True
    """With TP, shard the head by vocabulary; false keeps it whole and shards the tokens."""
    pp_schedule: Annotated[Literal["1f1b", "interleaved", "zero_bubble"], _SCHEDULE] = "1f1b"
    """`interleaved` and `zero_bubble` give each rank two stages, for less idle time."""
    plan_overrides: dict[Text, Text] = {}
    """A [style](parallelism.md#the-plan) for each pattern of module names."""


class Fsdp(Section):
    """How weights, gradients and optimizer state are sharded."""

    dp_shard_size: Count | None = None
    """Ranks that share one copy; the rest replicate. Unset, all DP and CP ranks."""
    edp_shard_size: Count | None = None
    """The same for experts. Unset, they have as many copies as the other weights."""
    reshard_after_forward: Auto | bool = "auto"
    """true frees a layer's gathered weights until its backward."""
    reduce_once: Auto | bool = "auto"
    """true holds whole gradients until a step's last micro-batch; false reduces them after each."""
    cpu_offload: bool = False
    """Keep the shards and the optimizer on the host."""
