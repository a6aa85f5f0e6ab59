"""A second instance of a model's modules, whole and not laid out, that generates from borrowed weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_mesh import traits_of
from hp_models import ExecutionPath, fuse_for_generation, pin_grouped_experts, use_torch_operators
from hp_parallel import fp32_parameters
from hp_trainer.config.reading import overridden
from hp_trainer.trainer.model.builder import ModelBuilder


class WholeModel:
    """It has the adapter and the quantized layers of `builder`'s model, and transformers' own attention.

    Settle `model.frozen`, and then call `ready` once.
    """

    def __init__(self, builder: ModelBuilder, device: torch.device) -> None:
        self._device, self._dtype = device, builder.dtype
        # A tower gains from `sdpa`. For text, batches bring their own attention.
        path = ExecutionPath("sdpa" if builder.media else "eager", chunked_head=False)
        config = overridden(builder.config, {"model.mtp_depth": 0})
        self.model, self.as_in_source = replace(builder, config=config, path=path).build()
        self.dtypes: dict[str, torch.dtype] = {}  # the type that each parameter computes in

    def ready(self, *, embedding_on_host: bool = False, fused: bool = True) -> None:
        """Give the modules their formats and kernels, and move their buffers to the device."""
        model = self.model.eval()
        model.frozen.apply(embedding_on_host=embedding_on_host)
        pin_grouped_experts(model.model.config.get_text_config(decoder=True), self._device, self._dtype)
        if traits_of(self._device).is_host:
            use_torch_operators(model.model, fused_steps=fused)
        if traits_of(self._device).cuda_libraries:
            fuse_for_generation(model.model)  # It leaves the linear layers alone, so peft may wrap them.
        elif fused and traits_of(self._device).is_host:
            model.fuse(head=True)
        elif fused:
            model.fuse_for_accelerator(adapters=True, in_place=True)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self._device))
        in_fp32 = fp32_parameters(model)
        for name, parameter in model.model.named_parameters():
            usual = self._dtype if parameter.is_floating_point() else parameter.dtype
            self.dtypes[name] = torch.float32 if parameter in in_fp32 else usual

    @contextmanager
    def holding(self, weights: Callable[[str, torch.dtype], Tensor]) -> Iterator[PreTrainedModel]:
        """Yield the transformers model with these weights, and let go of them afterwards."""
        model = self.model.model
        with ExitStack() as stack:
            values = {
                parameter: nn.Parameter(weights(name, self.dtypes[name]), requires_grad=False)
                for name, parameter in model.named_parameters()
            }
            # `swap_tensors` would refuse a tensor that the profiler has seen. Tied parameters get one value.
            for module in model.modules():
                for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                    setattr(module, name, values[parameter])
                    stack.callback(setattr, module, name, parameter)
            if self.model.adapter:
                self.model.adapter.add_token_rows(model, stack)
            yield model
