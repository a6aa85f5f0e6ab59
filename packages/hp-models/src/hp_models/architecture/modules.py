"""Functions that find the parts of a transformers model."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

SCORE, SCORE_WEIGHT = "score", "score.weight"  # a reward model's head, as transformers names it


def decoder_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the decoder's layers by name. They are the children of its largest ModuleList."""
    inside = set(model.get_decoder().modules())
    lists = {name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList) and m in inside}
    if not lists:
        return {}
    name = max(lists, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()))
    blocks = {f"{name}.{index}": block for index, block in lists[name].named_children()}
    # Layers that share weights have to be gathered together, with the root.
    owned = [parameter for block in blocks.values() for parameter in block.parameters()]
    return blocks if len(set(owned)) == len(owned) else {}


def name_of(model: nn.Module, submodule: nn.Module) -> str:
    """Return a submodule's name in `model.named_modules()`."""
    return next(str(name) for name, module in model.named_modules() if module is submodule)


def embedding_width(model: PreTrainedModel) -> int:
    """Return the width of a token's embedding, which in a few families is not the hidden size."""
    return int(model.get_input_embeddings().get_parameter("weight").shape[1])


def modules_with_owners(
    module: nn.Module, owner: PreTrainedModel, name: str = ""
) -> Iterator[tuple[str, nn.Module, PreTrainedModel]]:
    """Yield each module, children first, with its name and the model whose rule initializes it."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for key, child in module.named_children():
        yield from modules_with_owners(child, owner, f"{name}.{key}".lstrip("."))
    yield name, module, owner
