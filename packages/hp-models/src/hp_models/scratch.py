"""Random first weights by the model's own rules, a layer at a time and the same on every layout."""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_models.build import decoder_blocks, owners
from hp_models.errors import ModelError


def random_weights(model: PreTrainedModel, seed: int) -> Iterator[tuple[str, Tensor]]:
    """`model` is on `meta` and in fp32, and is used up."""
    modules = list(owners(model, model))
    blocks = list(decoder_blocks(model))
    parts: dict[str, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        parts.setdefault(next((block for block in blocks if name.startswith(f"{block}.")), ""), {})[name] = (
            parameter
        )
    for part, parameters in parts.items():
        for parameter in parameters.values():
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.full(parameter.shape, torch.nan)))
        real = set(parameters.values())
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            digest = hashlib.blake2b(f"{seed} {part}".encode(), digest_size=7).digest()
            torch.default_generator.manual_seed(int.from_bytes(digest))
            # A parent may set its children's weights, as GPT-2 scales its projections.
            for name, module, owner in modules:
                if (
                    not part or f"{name}.".startswith(f"{part}.") or part.startswith(name)
                ) and real.intersection(module.parameters()):
                    if isinstance(module, nn.Linear | nn.Embedding):
                        module.reset_parameters()
                    owner._init_weights(module)
        for name, parameter in parameters.items():
            if parameter.isnan().any():
                raise ModelError(
                    f"the model has no rule to initialise {name}.\n"
                    "Build it with from_config, save it, and train that folder without model.from_scratch."
                )
            yield name, parameter.detach().clone()
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty(parameter.shape, device="meta")))
