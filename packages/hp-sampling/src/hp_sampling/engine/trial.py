"""Finds out whether the engine's passes give a model's own logits. A family's name proves nothing."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from hp_base import ran_out_of_memory
from hp_kernels import PageTable
from hp_sampling._compat import attention_implementation
from hp_sampling.engine.model_runner import ModelRunner, evaluating
from hp_sampling.engine.passes import Chunk, as_tensor

# The prompts' tokens before their first step. The last prompt is read in two chunks, which meet at `_CUT`.
_READ, _STEPS, _CUT = (4, 0, 5), 2, 2
# These bound the logits' mean error, relative to their spread. A mistake gives about 1 in a trained model.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 0.1


class Batching(NamedTuple):
    """How a model runs in batches.

    Attributes:
        continues: Whether a pass over several tokens can go on from its states.
        max_tokens: The longest sequence whose result does not depend on the others.
    """

    runner: ModelRunner
    continues: bool
    max_tokens: int


def try_batching(model: PreTrainedModel) -> Batching | str:
    """Decode a few made-up sequences together, and return how that goes, or why it does not."""
    for seed in range(tries_for(model.dtype)):
        if isinstance(found := _try(model, seed), Batching):
            break
    return found


def _try(model: PreTrainedModel, seed: int) -> Batching | str:
    config, generator = model.config.get_text_config(decoder=True), torch.Generator().manual_seed(seed)
    # Control tokens, as for media, lie at the ends of a vocabulary.
    size, shape = config.vocab_size, (len(_READ), max(_READ) + _STEPS)
    token_ids = torch.randint(size // 4, size // 2, shape, generator=generator, device="cpu")
    with evaluating(model), attention_implementation(model, "eager"):
        whole = model(input_ids=token_ids.to(model.device), use_cache=False).logits
    expected = torch.stack([row[n : n + _STEPS] for row, n in zip(whole, _READ, strict=True)])
    reason = ""
    for continues in (True, False):
        try:
            runner = ModelRunner(model)
            if agree(_decode(runner, token_ids.tolist(), continues), expected, model.dtype):
                runner.release()
                return Batching(runner, continues, _max_tokens(config))
            reason = "its logits in a batch differ from its own"
            if not runner.state_bytes:
                break
        except Exception as error:  # Each family fails in its own way.
            if ran_out_of_memory(error):
                raise
            reason = f"its layers do not take the batches' cache ({type(error).__name__}: {str(error)[:100]})"
    return reason


def tries_for(dtype: torch.dtype) -> int:
    """In 16 bits, rounding can tip a real model's reading of a token. A mistake shows in every try."""
    return 3 if dtype.itemsize == 2 else 1


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Return whether two sets of logits are the same, but for the rounding of a model of this type."""
    # Some models rule tokens out with the lowest number. Those that are not finite are refused later.
    usual = expected.isfinite() & (expected > torch.finfo(expected.dtype).min)
    expected, found = (one.float().where(usual, 0) for one in (expected, found))
    tolerance = _TOLERANCE if dtype.itemsize > 2 else _TOLERANCE_IN_16_BITS
    return bool((found - expected).abs().mean() <= tolerance * expected.std())


def _decode(runner: ModelRunner, token_ids: list[list[int]], continues: bool) -> Tensor:
    """Return the logits after each step, [sequences, steps, vocabulary]. Each sequence has one page."""
    count, device = len(_READ), runner.device
    runner.cache.resize(count, 0)
    runner.rows.make_room(count)
    cut = _CUT if continues else _READ[-1]
    first, last = Chunk(token_ids[0][: _READ[0]], 0, [0]), Chunk(token_ids[-1][:cut], 0, [count - 1])
    if runner.state_bytes:
        runner.rows.write(0, runner.prefill([first]))
    states = runner.prefill([last] if runner.state_bytes else [first, last])
    if continues:
        states = runner.prefill([Chunk(token_ids[-1][cut : _READ[-1]], cut, last.pages)], states)
    runner.rows.write(count - 1, states)
    pages, logits = as_tensor(range(count), device).int(), []
    for step in range(_STEPS):
        positions = as_tensor([read + step for read in _READ], device)
        tokens = as_tensor([row[read + step] for row, read in zip(token_ids, _READ, strict=True)], device)
        logits.append(runner.decode(tokens, positions, PageTable(positions.int(), pages, pages, 1)))
    return torch.stack(logits, 1)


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
