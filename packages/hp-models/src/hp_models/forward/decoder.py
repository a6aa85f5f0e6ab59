"""Calls the transformers model, and takes from it what the loss needs."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_models.forward.execution_path import ExecutionPath
from hp_models.forward.inputs import ModelInputs


def run_decoder(model: PreTrainedModel, path: ExecutionPath, head_name: str, inputs: ModelInputs) -> Tensor:
    """Return the head's input, [1, local tokens, width], or without a chunked head the model's own logits."""
    arguments: dict[str, Any] = {"input_ids": inputs.input_ids[0][None], "use_cache": False}
    if path.packed:
        # Without a mask, transformers would read the positions back from the device to look for documents.
        arguments["attention_mask"] = torch.ones_like(inputs.input_ids[0], dtype=torch.bool)[None]
        arguments["position_ids"] = inputs.positions.unsqueeze(-2)
        arguments["hp_documents"] = inputs.documents
    if not path.chunked_head:
        logits: Tensor = model(**arguments).logits
        return logits
    captured: list[Tensor] = []

    def capture(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        # Whatever the family does before its head has been done. The head itself gets no tokens.
        captured.append(args[0])
        return args[0][..., :0, :]

    with model.get_submodule(head_name).register_forward_pre_hook(capture):
        model(**arguments)
    (hidden,) = captured
    return hidden
