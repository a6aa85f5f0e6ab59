"""A tiny random copy of a model, whose windows, chunks and caps take effect within a few tokens."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hp_models.architecture.build import from_config
from hp_models.architecture.random_init import preserved_rng
from hp_models.errors import ModelError, model_fault
from hp_models.features.stateful import use_torch_operators
from hp_models.forward.attention import PACKED
from hp_models.probing.shrink import shrunk

_MAX_PARAMETERS = 200_000_000


def tiny_model(
    config: PreTrainedConfig, *, tp: int = 1, ep: int = 1, trust_remote_code: bool = False
) -> PreTrainedModel:
    """Return a tiny random copy of the model, in fp32 with eager attention, and the same on every call.

    Its sizes are divisible by `tp` and `ep` if the model's are. Every layer stays, so that each kind of layer
    is there whatever key chooses it. Raise ModelError if no such copy runs.
    """
    faults = []
    # Narrow heads are quicker and round less, but other settings may depend on a head's width.
    for narrow_heads in (True, False):
        try:
            with silenced(), preserved_rng(), torch.no_grad():
                small = shrunk(config, tp, ep, narrow_heads=narrow_heads)
                model = random_model(small, "eager", trust_remote_code)
                model(input_ids=torch.arange(7)[None], use_cache=False)
            return model
        except Exception as error:  # A shrunk config may upset the model in any way.
            faults.append(model_fault(error))
    raise ModelError(f"no small copy of it runs ({faults[-1]})")


def random_model(config: PreTrainedConfig, attention: str, trust_remote_code: bool) -> PreTrainedModel:
    """Return a model with the same weights on every call, large enough for each mechanism to matter."""
    make = partial(from_config, attention=attention, dtype=torch.float32, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        on_meta = make(config)
    if sum(tensor.numel() for tensor in (*on_meta.parameters(), *on_meta.buffers())) > _MAX_PARAMETERS:
        raise NotImplementedError("its config does not shrink")
    with preserved_rng(), torch.no_grad():
        torch.default_generator.manual_seed(0)
        randomize(model := make(config))
    if attention != PACKED:
        use_torch_operators(model)
    model.eval()
    return model


@torch.no_grad()
def randomize(model: PreTrainedModel) -> None:
    """Give a model weights that let every mechanism matter, and do not blow rounding up."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=0.7 * max(parameter.shape[-2:]) ** -0.5)
        elif parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)


@contextmanager
def silenced() -> Iterator[None]:
    """Silence warnings inside the block, since those of a shrunk config say nothing about the real one."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
