"""The private names of torch and transformers in use here. tests/test_compat.py fails when one changes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

foreach_copy_ = torch._foreach_copy_


@contextmanager
def attention_implementation(model: PreTrainedModel, name: str) -> Iterator[None]:
    """Let the language model attend by another implementation for a while. Its towers keep theirs.

    `set_attn_implementation` reads the model's source on each call, and warns about the towers.
    """
    config = model.config.get_text_config(decoder=True)
    before, config._attn_implementation_internal = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before
