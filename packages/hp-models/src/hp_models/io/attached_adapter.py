"""A saved adapter that a loaded model computes with for a while. The model's weights stay as they are."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hp_models.adapters.settings import Lora
from hp_models.errors import ModelError
from hp_models.io.saved_adapter import SavedAdapter


class AttachedAdapter:
    """Calling it gives the context in which it applies. Merged, small changes would be lost in 16 bits."""

    def __init__(self, model: PreTrainedModel, config: Path, weights: Path) -> None:
        saved = SavedAdapter(weights.parent.name, None, [config, weights])
        lora, factors, modules = Lora(**saved.settings), saved.factors, dict(model.named_modules())
        if saved.has_more_than_factors or not factors:
            raise ModelError(f"{saved.name} is no adapter of linear layers alone.\nServe it as the model.")
        self._model, self._factors = model, list[tuple[nn.Module, Tensor, Tensor]]()
        for name in dict.fromkeys(key.partition(".lora_")[0] for key in factors):
            pair = [factors[key] for side in "AB" if (key := f"{name}.lora_{side}.weight") in factors]
            inputs, outputs = _widths(modules.get(name))
            if [one.shape for one in pair] != [(lora.rank, inputs), (outputs, lora.rank)]:
                raise ModelError(
                    f"{name} in {saved.name} fits no linear layer here.\nServe the adapter's base."
                )
            self._factors.append((modules[name], pair[0], pair[1] * lora.scale))

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module, *factors in self._factors:
                a, b = (one.to(self._model.device, self._model.dtype) for one in factors)
                hooks.enter_context(module.register_forward_hook(partial(_adapted, a, b)))
            yield


def _widths(module: nn.Module | None) -> tuple[int, int]:
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return (module.in_features, module.out_features) if isinstance(module, nn.Linear) else (-1, -1)


def _adapted(a: Tensor, b: Tensor, _: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
    return out + F.linear(F.linear(inputs[0].to(a.dtype), a), b)
