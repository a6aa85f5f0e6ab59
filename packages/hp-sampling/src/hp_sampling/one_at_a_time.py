"""One completion through transformers' `generate`, with the batches' choice of tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from hp_sampling.sequences import Advance, Growing


def generate_alone(model: Any, sequence: Growing, inputs: Mapping[str, Tensor], advance: Advance) -> None:
    """Complete a sequence. `inputs` are further arguments of the model."""
    ended, token_ids = [False], torch.tensor([sequence.prompt_ids], device=model.device)

    def force_choice(_: Tensor, logits: Tensor) -> Tensor:
        # On an accelerator, `generate` may take one more step before it hears of the end.
        if not ended[0]:
            ended[:] = advance([sequence], logits)
        forced = torch.full_like(logits, -torch.inf)
        forced[0, sequence.token_ids[-1]] = 0
        return forced

    def has_ended(*_: Any, **__: Any) -> Tensor:
        return torch.tensor(ended, device=model.device)

    arguments = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    arguments |= {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    # The model's own defaults may hold penalties, which would change the logits.
    defaults, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.generate(
            **arguments,
            max_new_tokens=sequence.max_new_tokens,
            do_sample=False,
            use_cache=True,
            logits_processor=LogitsProcessorList([force_choice]),
            stopping_criteria=StoppingCriteriaList([has_ended]),
        )
    finally:
        model.generation_config = defaults
