"""How many ranks each axis has."""

from dataclasses import dataclass

from hp_mesh.errors import MeshError


@dataclass(frozen=True, kw_only=True)
class Layout:
    """`dp_shard` ranks share one copy of the model, and there are `dp_replicate` copies."""

    dp_replicate: int = 1
    dp_shard: int = 1

    @classmethod
    def fit(cls, world_size: int, *, dp_shard: int | None = None) -> "Layout":
        """Shard over `dp_shard` ranks (by default all), and replicate over the rest."""
        dp_shard = world_size if dp_shard is None else dp_shard
        if dp_shard < 1 or world_size % dp_shard:
            fitting = ", ".join(str(n) for n in range(1, world_size + 1) if world_size % n == 0)
            raise MeshError(
                f"dp_shard_size={dp_shard} does not divide the number of ranks, {world_size}.\n"
                f"Use one of {fitting}, or start another number of ranks."
            )
        return cls(dp_replicate=world_size // dp_shard, dp_shard=dp_shard)

    @property
    def world_size(self) -> int:
        return self.dp_replicate * self.dp_shard

    def __str__(self) -> str:
        if self.world_size == 1:
            return "one process"
        if self.dp_shard == 1:
            return f"{self.dp_replicate} replicas"
        if self.dp_replicate == 1:
            return f"FSDP over {self.dp_shard} ranks"
        return f"HSDP, {self.dp_replicate} replicas of {self.dp_shard} shards"
