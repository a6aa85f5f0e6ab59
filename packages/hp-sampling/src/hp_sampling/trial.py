"""Finds out whether batches give a model's own logits. A family's name proves nothing."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from hp_sampling._compat import attention_implementation
from hp_sampling.attention import NAME
from hp_sampling.model_runner import ModelRunner

_LENGTHS, _STEPS = (5, 1, 3), 2
# These bound the logits' mean error, relative to their spread. A mistake gives about 1 in a trained model.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 0.1


@dataclass(frozen=True)
class Batching:
    """How a model runs in batches.

    Attributes:
        stateful: Whether some layers carry a state, so that each prompt needs a pass of its own.
        row_bytes: The cache of one sequence of so many tokens.
        max_tokens: The longest sequence whose result does not depend on the others.
    """

    stateful: bool
    row_bytes: Callable[[int], int]
    max_tokens: int


def try_batching(model: PreTrainedModel) -> Batching | str:
    """Decode a few made-up sequences together, and return how that goes, or why it does not."""
    config, longest = model.config.get_text_config(decoder=True), max(_LENGTHS) + _STEPS
    generator = torch.Generator().manual_seed(0)
    # Control tokens, as for media, lie at the ends of a vocabulary.
    size, shape = config.vocab_size, (len(_LENGTHS), longest)
    token_ids = torch.randint(size // 4, size // 2, shape, generator=generator, device="cpu")
    with attention_implementation(model, "eager"):
        whole = model(input_ids=token_ids.to(model.device), use_cache=False).logits
    expected = torch.stack([row[n - 1 : n + _STEPS] for row, n in zip(whole, _LENGTHS, strict=True)])
    try:
        with attention_implementation(model, NAME):
            runner = ModelRunner(model, len(_LENGTHS), longest)
            found = _decode(runner, token_ids.tolist())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Each family fails in its own way.
        return f"its layers do not take the batches' cache ({type(error).__name__}: {str(error)[:100]})"
    # Some models rule tokens out with the lowest number.
    usual = expected > torch.finfo(expected.dtype).min
    expected, found = expected[usual].float(), found[usual].float()
    tolerance = _TOLERANCE if model.dtype.itemsize > 2 else _TOLERANCE_IN_16_BITS
    if (found - expected).abs().mean() > tolerance * expected.std():
        return "its logits in a batch differ from its own"
    return Batching(runner.stateful, runner.row_bytes, _max_tokens(config))


def _decode(runner: ModelRunner, token_ids: list[list[int]]) -> Tensor:
    """Return the logits after each prompt and each step, [sequences, 1 + steps, vocabulary]."""
    first, *others = (row[:length] for row, length in zip(token_ids, _LENGTHS, strict=True))
    starts = [runner.add([first], [1])]
    for some in [[prompt] for prompt in others] if runner.stateful else [others]:
        starts.append(runner.add(some, [1] * len(some)))
    steps = (
        runner.step([row[length + step] for row, length in zip(token_ids, _LENGTHS, strict=True)])
        for step in range(_STEPS)
    )
    return torch.stack([torch.cat(starts), *steps], 1)


def _max_tokens(config: PreTrainedConfig) -> int:
    """Past some length, these models take RoPE's frequencies or a temperature from the whole call."""
    settings: dict[str, Any] = config.to_dict()
    rope, limits = settings.get("rope_parameters") or {}, [sys.maxsize]
    for one in [part for part in rope.values() if isinstance(part, dict)] or [rope]:
        if one.get("rope_type") == "longrope":
            limits.append(one["original_max_position_embeddings"])
        elif "dynamic" in str(one.get("rope_type")):
            limits.append(settings["max_position_embeddings"])
    if settings.get("attn_temperature_tuning"):
        limits.append(settings["floor_scale"] - 1)
    return min(limits)
