"""Graph mode's section of the config. The string under a key is its entry in the manual."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from hp_trainer import AppSection

_SHARDS = "fsdp_config.dp_shard_size"
# YAML 1.1 reads a bare `off` as false.
_OFF = BeforeValidator(lambda value: "off" if value is False else value)


class Graph(AppSection):
    """These keys choose how a step is compiled and sharded, and leave its result as it is."""

    changes_result = False

    dp_mode: Literal["fsdp", "ddp", "hsdp"] | None = None
    """`ddp` replicates, and `hsdp` needs `fsdp_degree`."""
    fsdp_enabled: bool = True
    """false is `ddp`."""
    fsdp_degree: Annotated[int, Field(ge=1)] | None = None
    """The ranks that share one copy. Unset, `fsdp_config.dp_shard_size`."""
    fsdp_reshard_after_forward: bool | None = None
    """Gather again for the backward. Unset, `fsdp_config.reshard_after_forward`."""
    fsdp_bucketing: bool = True
    """Use one collective for each block."""
    enable_overlap: bool = True
    """Start a gather one block early, and await a reduction one block late."""
    ac_mode: Literal["none", "selective", "full"] | None = None
    """Unset, `model.activation_checkpointing`."""
    inductor_mode: Annotated[Literal["off", "default", "max-autotune"], _OFF] = "default"
    """`off` runs the graph uncompiled."""
    dump_path: Annotated[str, Field(min_length=1)] | None = None
    """A folder for the graph after each pass."""

    def aliases(self) -> list[tuple[str, str, Any]]:
        return [
            ("dp_mode", _SHARDS, {None: None, "ddp": 1}.get(self.dp_mode, "auto")),
            ("fsdp_enabled", _SHARDS, None if self.fsdp_enabled else 1),
            ("fsdp_degree", _SHARDS, self.fsdp_degree),
            (
                "fsdp_reshard_after_forward",
                "fsdp_config.reshard_after_forward",
                self.fsdp_reshard_after_forward,
            ),
            ("ac_mode", "model.activation_checkpointing", self.ac_mode),
        ]

    def for_trial(self) -> Self:
        return self.model_copy(update={"inductor_mode": "off", "dump_path": None})
