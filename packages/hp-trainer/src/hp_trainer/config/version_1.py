"""The `graph` section as version 1 of the config has it, for code that does not bring its own.

Every config of that version may hold it, whichever app saved it, and an app may ask for it by name.
This copy is part of the format and never changes. Graph mode's own section is in hp-graph-train.
"""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from hp_base import InputError
from hp_trainer.config.values import OFF, AppSection, Count, Text


class GraphV1(AppSection):
    changes_result = False

    dp_mode: Literal["fsdp", "ddp", "hsdp"] | None = None
    fsdp_enabled: bool = True
    fsdp_degree: Count | None = None
    fsdp_reshard_after_forward: bool | None = None
    fsdp_bucketing: bool = True
    enable_overlap: bool = True
    ac_mode: Literal["none", "selective", "full"] | None = None
    inductor_mode: Annotated[Literal["off", "default", "max-autotune"], OFF] = "default"
    dump_path: Text | None = None

    def aliases(self) -> list[tuple[str, str, Any]]:
        return [
            (
                "dp_mode",
                "fsdp_config.dp_shard_size",
                self.dp_mode and (1 if self.dp_mode == "ddp" else "auto"),
            ),
            ("fsdp_enabled", "fsdp_config.dp_shard_size", None if self.fsdp_enabled else 1),
            ("fsdp_degree", "fsdp_config.dp_shard_size", self.fsdp_degree),
            (
                "fsdp_reshard_after_forward",
                "fsdp_config.reshard_after_forward",
                self.fsdp_reshard_after_forward,
            ),
            ("ac_mode", "model.activation_checkpointing", self.ac_mode),
        ]

    def for_trial(self) -> Self:
        return self.model_copy(update={"inductor_mode": "off", "dump_path": None})


def refuse_unread_keys(section: AppSection, app_sections: Collection[str]) -> None:
    """Refuse `graph` keys in an app that would not read them."""
    if "graph" not in app_sections and section != GraphV1():
        raise InputError("the graph keys are for graph mode.\nRemove them, or use hp-graph-train.")
