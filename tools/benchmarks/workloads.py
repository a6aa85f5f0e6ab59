"""The models on which hp and its peers are compared."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jobs import fetched

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE, MOE_LAYERS = "ibm-granite/granite-3.1-1b-a400m-instruct", 3
QWEN3_5 = {
    **{"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 248_320},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
WIDE_LLAMA = {
    **{"num_hidden_layers": 2, "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 49_152},
    **{"num_attention_heads": 32, "num_key_value_heads": 32, "tie_word_embeddings": True},
}


def _saved(folder: Path, source: str, make: Callable[[Any], Any]) -> str:
    """Save a model with the tokenizer of `source`, unless the folder has it."""
    from transformers import AutoTokenizer

    if not (folder / "tokenizer.json").exists():
        make(tokenizer := AutoTokenizer.from_pretrained(source)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def _random(kind: str, shape: dict[str, Any], model: str, folder: Path | str) -> str:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def make(tokenizer: Any) -> Any:
        ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("eos", "pad")}
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape, **ids))

    return _saved(Path(folder, kind), fetched(model), make)


def random_qwen3_5(model: str, folder: Path | str) -> str:
    """Random weights of Qwen3.5-0.8B's widths and vocabulary in four layers, with this model's tokenizer."""
    return _random("qwen3_5_text", QWEN3_5, model, folder)


def wide_llama(model: str, folder: Path) -> str:
    """Random weights of SmolLM2-1.7B's widths in two layers. Two ranks divide its heads."""
    return _random("llama", WIDE_LLAMA, model, folder)


def short_moe(folder: Path) -> str:
    from transformers import AutoModelForCausalLM

    source = fetched(MOE)
    return _saved(
        folder / "moe",
        source,
        lambda _: AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=MOE_LAYERS),
    )
