"""How many ranks each axis has."""

import math
from dataclasses import dataclass

from hp_mesh.errors import MeshError


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The size of each axis of parallelism. The world is `pp` stages of `dp * cp * tp` ranks.

    Of a stage's `dp * cp` ranks, `dp_shard` share one copy of the weights, and there are `dp_replicate`
    copies. For experts, all of a stage's ranks are divided again: `ep` hold different experts, `edp_shard`
    share one copy of each, and the rest replicate.
    """

    dp_replicate: int = 1
    dp_shard: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    edp_shard: int = 1

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            _check_positive(name, size)
        _check_divides("cp_size", self.cp, self.dp_replicate * self.dp_shard, "the DP and CP ranks")
        _check_divides("ep_size", self.ep, self.world_size // self.pp, "the ranks of a pipeline stage")
        _check_divides("edp_shard_size", self.edp_shard, self.edp, "the ranks that hold the same experts")

    @classmethod
    def fit(
        cls,
        world_size: int,
        *,
        tp: int = 1,
        cp: int = 1,
        pp: int = 1,
        ep: int = 1,
        dp_shard: int | None = None,
        edp_shard: int | None = None,
    ) -> "Layout":
        """Return the layout in which data parallelism takes the ranks that the other axes leave.

        By default, the weights are sharded over all of those ranks.
        """
        sizes = {"pp": pp, "tp": tp, "cp": cp}
        for name, size in (sizes | {"ep": ep}).items():
            _check_positive(name, size)
        if world_size % (needed := math.prod(sizes.values())):
            named = {name: size for name, size in sizes.items() if size > 1}
            fitting, left = [], world_size
            for name, size in named.items():
                fitting.append(f"{name}_size={math.gcd(size, left)}")
                left //= math.gcd(size, left)
            raise MeshError(
                f"{' x '.join(f'{name}_size={size}' for name, size in named.items())} does not divide the "
                f"number of ranks, {world_size}.\n"
                f"Start {needed} ranks or a multiple (--nproc {needed}), or use {' '.join(fitting)}."
            )
        _check_divides("ep_size", ep, world_size // pp, "the ranks of a pipeline stage")
        data_ranks = world_size // (pp * tp)
        dp_shard = data_ranks if dp_shard is None else dp_shard
        _check_divides("dp_shard_size", dp_shard, data_ranks, "the DP and CP ranks")
        if edp_shard is None:
            # Experts get as many copies as the other weights, or the fewest more that fit.
            edp_shard = max(
                n for n in _divisors(world_size // (pp * ep)) if n == 1 or n * ep <= dp_shard * tp
            )
        return cls(
            dp_replicate=data_ranks // dp_shard,
            dp_shard=dp_shard,
            tp=tp,
            cp=cp,
            pp=pp,
            ep=ep,
            edp_shard=edp_shard,
        )

    @property
    def world_size(self) -> int:
        return self.pp * self.dp_replicate * self.dp_shard * self.tp

    @property
    def dp(self) -> int:
        """The number of data-parallel replicas, among which a step's data is divided."""
        return self.dp_replicate * self.dp_shard // self.cp

    @property
    def edp(self) -> int:
        """The number of ranks that hold the same experts."""
        return self.world_size // (self.pp * self.ep)

    @property
    def splits_the_model(self) -> bool:
        """Whether it takes several ranks to compute one micro-batch."""
        return max(self.tp, self.cp, self.pp, self.ep) > 1

    def __str__(self) -> str:
        axes = {"TP": self.tp, "CP": self.cp, "PP": self.pp, "EP": self.ep}
        parts = [f"{name} {size}" for name, size in axes.items() if size > 1]
        if self.dp_shard > 1 and self.dp_replicate > 1:
            parts.append(f"HSDP, {self.dp_replicate} replicas of {self.dp_shard} shards")
        elif self.dp_shard > 1:
            parts.append(f"FSDP over {self.dp_shard} ranks")
        elif self.dp_replicate > 1:
            parts.append(f"{self.dp_replicate} replicas")
        return ", ".join(parts) or "one process"


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _check_positive(name: str, size: int) -> None:
    if size < 1:
        raise MeshError(f"{name}={size} is no number of ranks.\nUse 1 or more.")


def _check_divides(name: str, size: int, ranks: int, what: str) -> None:
    _check_positive(name, size)
    if ranks % size:
        raise MeshError(
            f"{name}={size} does not divide {what}, which are {ranks}.\n"
            f"Use one of {', '.join(map(str, _divisors(ranks)))}, or start another number of ranks (--nproc)."
        )
