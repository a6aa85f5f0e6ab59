"""Checks that no token sees a later one. A model that does would learn to copy its targets."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hp_models.architecture.build import build_model
from hp_models.architecture.families import Family
from hp_models.architecture.modules import embedding_width
from hp_models.errors import ModelError, model_fault

_LENGTH = 13


def require_causal(config: PreTrainedConfig, tiny: PreTrainedModel | None, trust_remote_code: bool) -> None:
    """Raise ModelError unless a run of the model shows it to be causal.

    The tiny copy is tried first. Without a verdict from it, the model runs at its full size, on the CPU and
    then on the accelerator, which some kernels need.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    faults = []
    for device in (None, torch.device("cpu"), *([accelerator] if accelerator else [])):
        try:
            model = _full_size_model(config, device, trust_remote_code) if device else tiny
            if model is None:
                continue
            causal = _is_causal(model)
        except Exception as error:  # Each family's code raises its own.
            faults.append(model_fault(error))
            continue
        if not causal:
            raise ModelError(
                f"{config.model_type} lets a token see later ones, so it cannot learn to predict them.\n"
                "Name a decoder."
            )
        return
    raise ModelError(
        f"{config.model_type} cannot be checked for causal attention, since it does not run: {faults[-1]}\n"
        "Make sure that transformers runs it on this machine in fp32 with attn_implementation='eager'."
    )


@torch.no_grad()
def _is_causal(model: PreTrainedModel) -> bool:
    """Return whether changing the last token leaves the logits of all earlier ones as they were."""
    vocab_size, generator = Family.of(model.config).vocab_size, torch.Generator().manual_seed(0)
    # Special tokens tend to be at either end of a vocabulary.
    ids = torch.randint(vocab_size // 2, vocab_size * 3 // 4 + 1, (_LENGTH,), generator=generator)
    changed = torch.cat([ids[:-1], ids[-1:] - 1])
    logits = []
    for tokens in (ids, changed):
        # A model that draws noise even in evaluation must draw the same in both calls.
        torch.default_generator.manual_seed(0)
        logits.append(model(input_ids=tokens[None].to(model.device), use_cache=False).logits[0])
    before, after = logits
    if not (before.isfinite().all() and after.isfinite().all()):
        raise ValueError("its logits are not finite")
    if torch.equal(before, after):
        raise ValueError("its logits do not depend on the last token")
    return bool((before - after)[:-1].norm() <= 1e-4 * before[:-1].norm())


def _full_size_model(
    config: PreTrainedConfig, device: torch.device, trust_remote_code: bool
) -> PreTrainedModel:
    """Return the model with random weights that take no more memory than its largest matrix.

    Every matrix, and every expert of a stack, is a view of the same random numbers.
    """
    try:
        model = build_model(config, trust_remote_code=trust_remote_code)
    except ModelError:
        model = build_model(config, init_device="cpu", trust_remote_code=trust_remote_code)
    parameters = dict(model.named_parameters())
    size = max(parameter.shape[-2:].numel() for parameter in parameters.values()) + len(parameters)
    pool = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device)
    pool *= embedding_width(model) ** -0.5
    for offset, (name, parameter) in enumerate(parameters.items()):
        if parameter.ndim > 1:
            matrix = parameter.shape[-2:]
            value = pool[offset : offset + matrix.numel()].view(matrix).expand(parameter.shape)
        else:
            value = torch.full(parameter.shape, 0.0 if "bias" in name else 1.0, device=device)
        torch.utils.swap_tensors(parameter, nn.Parameter(value.to(parameter.dtype), requires_grad=False))
    model.to(device).eval()
    return model
