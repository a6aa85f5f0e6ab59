"""Graph mode's section of the config. The string under a key is its entry in the manual."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hp_trainer import AppSection, Config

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
    """`off` runs the graph uncompiled. On a CPU, `default` does too, with hp's kernels in it."""
    dump_path: Annotated[str, Field(min_length=1)] | None = None
    """A folder for the graph after each pass."""

    def for_trial(self) -> Self:
        return self.model_copy(update={"inductor_mode": "off", "dump_path": None})


class GraphConfig(Config):
    """hp's config with the `graph` section, five of whose keys stand in for keys of hp's own."""

    graph: Graph = Graph()

    @property
    def dp_shard_size(self) -> Any:
        given = {
            "graph.dp_mode": 1 if self.graph.dp_mode == "ddp" else None,
            "graph.fsdp_enabled": None if self.graph.fsdp_enabled else 1,
            "graph.fsdp_degree": self.graph.fsdp_degree,
        }
        return _agreed(given | {"fsdp_config.dp_shard_size": super().dp_shard_size})

    @property
    def reshard_after_forward(self) -> Any:
        own = {"graph.fsdp_reshard_after_forward": self.graph.fsdp_reshard_after_forward}
        return _agreed(own | {"fsdp_config.reshard_after_forward": super().reshard_after_forward})

    @property
    def activation_checkpointing(self) -> Any:
        usual = {"model.activation_checkpointing": super().activation_checkpointing}
        return _agreed({"graph.ac_mode": self.graph.ac_mode, **usual})

    @model_validator(mode="after")
    def _graph_keys_agree(self) -> Self:
        _ = self.dp_shard_size, self.reshard_after_forward, self.activation_checkpointing
        return self


def _agreed(values: dict[str, Any]) -> Any:
    """Return the one value that some keys give a setting, or None if they give none."""
    given = {key: value for key, value in values.items() if value is not None}
    if len(set(given.values())) > 1:
        raise ValueError(f"{' and '.join(given)} contradict each other.\nKeep one.")
    return next(iter(given.values()), None)
