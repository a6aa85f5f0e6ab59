"""The keys that save memory and change the result, which `auto` therefore never sets."""

from typing import NamedTuple

import torch

from hp_trainer.config.reading import Overrides
from hp_trainer.config.schema import Config


class Saving(NamedTuple):
    """A change to a job, in words and as keys."""

    change: str
    keys: Overrides


def savings(config: Config, dtype: torch.dtype) -> list[list[Saving]]:
    """Return the ways to go on training in full, and those with LoRA, each from the least change on."""
    moments: Overrides = {"optimizer.name": "adamw_8bit"} if config.optimizer.name == "adamw" else {}
    in_full = [Saving("8-bit moments", moments)]
    if dtype == torch.bfloat16 and config.training.master_weights == "fp32":
        change = "8-bit moments and bf16 master weights" if moments else "bf16 master weights"
        in_full.append(Saving(change, moments | {"training.master_weights": "bf16"}))
    lora: Overrides = {} if config.lora.rank else {"lora.rank": 16}
    nf4 = lora if config.model.quantization == "nf4" else lora | {"model.quantization": "nf4"}
    with_lora = [Saving("LoRA", lora), Saving("LoRA on 4-bit weights", nf4)]
    with_lora += [Saving("LoRA on 4-bit weights, with 8-bit moments", nf4 | moments)] if moments else []
    ladders = [with_lora] if config.lora.rank else [in_full, with_lora]
    return [[saving for saving in ladder if saving.keys] for ladder in ladders]
