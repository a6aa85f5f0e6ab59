"""Adds peft's LoRA layers to a model."""

import importlib.util
import warnings
from collections.abc import Collection
from typing import Any

from transformers import PreTrainedModel

from hp_base import first_line
from hp_kernels import bitsandbytes
from hp_models.adapters.settings import Lora
from hp_models.errors import ModelError


def import_peft() -> Any:
    """Return peft, which is slow to import and which most runs do not need."""
    # peft would import bitsandbytes itself, which then asks the Hub for a kernel.
    if importlib.util.find_spec("bitsandbytes"):
        bitsandbytes()
    import peft

    return peft


def inject_lora(
    model: PreTrainedModel, lora: Lora, targets: list[str], modules: Collection[str], *, transposed: bool
) -> Any:
    """Adapt exactly the `targets` among the model's `modules`, and return a `LoraConfig` that does so."""
    peft = import_peft()
    # In an MoE model, peft reads a short name like gate_proj as the stacked experts too.
    short = {name.rpartition(".")[2] for name in targets}
    short_is_exact = [name for name in modules if name.rpartition(".")[2] in short] == targets
    names = sorted(short) if short_is_exact and not any("experts" in name for name in modules) else targets

    def new_config() -> Any:
        # Injection changes the config that it is given.
        return peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=list(names),
            fan_in_fan_out=transposed,
            use_rslora=lora.use_rslora,
        )

    on_meta = next(model.parameters()).is_meta
    try:
        with warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(new_config(), model, low_cpu_mem_usage=on_meta)
    except (ValueError, TypeError) as error:
        raise ModelError(f"peft cannot adapt this model: {first_line(error)}\nNarrow lora.targets.") from None
    adapted = [name.removesuffix(".lora_A") for name, _ in model.named_modules() if name.endswith(".lora_A")]
    if adapted != targets:
        raise ModelError(
            f"peft reads the targets otherwise, as with {min(set(adapted) ^ set(targets))}.\n"
            "Narrow lora.targets."
        )
    return new_config()
