"""Random initial weights by the model's own rules, drawn a layer at a time and equal on every layout."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_base import seed_of
from hp_mesh import traits_of
from hp_models._compat import init_weights
from hp_models.architecture.modules import decoder_blocks, modules_with_owners
from hp_models.errors import ModelError


def preserved_rng(device: torch.device | str = "cpu") -> AbstractContextManager[None]:
    """Return a context that restores the random state of the CPU, and of `device`, when it ends."""
    device = torch.device(device)
    if not traits_of(device).own_generator:
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def random_weights(model: PreTrainedModel, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yield a value for each parameter of `model`, which is on `meta`, in fp32, and of no use afterwards."""
    modules, blocks = list(modules_with_owners(model, model)), list(decoder_blocks(model))
    by_block: dict[str, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        block = next((block for block in blocks if name.startswith(f"{block}.")), "")
        by_block.setdefault(block, {})[name] = parameter
    for block, parameters in by_block.items():
        # A parent may set its children's weights, as GPT-2 scales its projections.
        related = [
            (module, owner)
            for name, module, owner in modules
            if not block or f"{name}.".startswith(f"{block}.") or block.startswith(name)
        ]
        yield from initial_values(parameters, related, seed)


def initial_values(
    parameters: Mapping[str, nn.Parameter], modules: Sequence[tuple[nn.Module, PreTrainedModel]], seed: int
) -> Iterator[tuple[str, Tensor]]:
    """Yield values for `parameters`, which end on `meta`, by initializing each module as its owner does."""
    for parameter in parameters.values():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.full(parameter.shape, torch.nan)))
    materialized = set(parameters.values())
    with preserved_rng(), torch.no_grad():
        torch.default_generator.manual_seed(seed_of(seed, next(iter(parameters))))
        for module, owner in modules:
            if materialized.intersection(module.parameters()):
                if isinstance(module, nn.Linear | nn.Embedding | nn.RMSNorm):
                    module.reset_parameters()
                init_weights(owner, module)
    for name, parameter in parameters.items():
        if parameter.isnan().any():
            raise ModelError(
                f"the model has no rule to initialise {name}.\n"
                "Build it with from_config, save it, and train that folder without model.from_scratch."
            )
        yield name, parameter.detach().clone()
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty(parameter.shape, device="meta")))
