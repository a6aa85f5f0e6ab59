"""Random first weights by the model's own rules, a layer at a time and the same on every layout."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_models.architecture.build import decoder_blocks, owners
from hp_models.errors import ModelError


def seed_of(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {name}".encode(), digest_size=7).digest())


def random_weights(model: PreTrainedModel, seed: int) -> Iterator[tuple[str, Tensor]]:
    """`model` is on `meta` and in fp32, and is used up."""
    modules, blocks = list(owners(model, model)), list(decoder_blocks(model))
    parts: dict[str, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        block = next((block for block in blocks if name.startswith(f"{block}.")), "")
        parts.setdefault(block, {})[name] = parameter
    for part, parameters in parts.items():
        # A parent may set its children's weights, as GPT-2 scales its projections.
        near = [
            m[1:] for m in modules if not part or f"{m[0]}.".startswith(f"{part}.") or part.startswith(m[0])
        ]
        yield from drawn(parameters, near, seed)


def drawn(
    parameters: Mapping[str, nn.Parameter], modules: Sequence[tuple[nn.Module, PreTrainedModel]], seed: int
) -> Iterator[tuple[str, Tensor]]:
    """Values for `parameters`, which stay on `meta`, by each module's owner's rule in turn."""
    for parameter in parameters.values():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.full(parameter.shape, torch.nan)))
    real = set(parameters.values())
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed_of(seed, next(iter(parameters))))
        for module, owner in modules:
            if real.intersection(module.parameters()):
                if isinstance(module, nn.Linear | nn.Embedding | nn.RMSNorm):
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
