"""The decoder's linear layers in FP8, through torchao. A CPU emulates it; it has never run on a GPU.

Each token has its own scale and weight gradients stay in the compute type, so nothing depends on
which documents share a micro-batch.
"""

import copy
import warnings
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import nn

from hp_mesh import MeshContext
from hp_models import Stage
from hp_trainer.errors import first_line


def fp8_layers(stage: Stage) -> list[str]:
    """Not adapters, which are too thin to gain, nor routers, whose near-ties would turn."""
    inside = {module for block in stage.blocks for module in block.modules()}
    routers = tuple(f"{name}." for name in stage.routers.names.values())
    return [
        name
        for name, module in stage.model.named_modules()
        if type(module) is nn.Linear
        and module in inside
        and not (module.in_features % 16 or module.out_features % 16)
        and ".lora_" not in name
        and not f"{name}.".startswith(routers)
    ]


def use_fp8(stage: Stage, mesh: MeshContext) -> None:
    """Call before the stage is laid out. Parameters and their names stay. Every rank calls it."""
    if problem := next(filter(None, mesh.gather_objects(_problem(mesh.device))), None):
        warnings.warn(f"FP8 is off on {mesh.device}, so no layer is rounded to it: {problem}", stacklevel=1)
    else:
        _convert(stage.model, set(fp8_layers(stage)), mesh.device)


def _convert(model: nn.Module, names: Collection[str], device: torch.device) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), emulate=device.type == "cpu")
    convert_to_float8_training(model, module_filter_fn=lambda _, name: name in names, config=config)


def _problem(device: torch.device) -> str | None:
    """What is wrong with one FP8 layer on this device, if anything."""
    generator = torch.Generator().manual_seed(0)
    x, weight, slope = (
        torch.randn(shape, generator=generator).to(device, torch.bfloat16)
        for shape in ((37, 64), (32, 64), (37, 32))
    )
    exact = nn.Sequential(layer := nn.Linear(64, 32, bias=False, device="meta"))
    layer.weight = nn.Parameter(weight)

    def results(model: nn.Module) -> tuple[torch.Tensor, ...]:
        out = model(x.requires_grad_())
        return out, *torch.autograd.grad(out, (x, *model.parameters()), slope)

    try:
        _convert(rounded := copy.deepcopy(exact), ["0"], device)
        pairs = zip(results(rounded), results(exact), strict=True)
        # With three bits of mantissa, about 4% is right.
        return None if all((a - b).norm() <= 0.08 * b.norm() for a, b in pairs) else "it gives other results"
    except (RuntimeError, AssertionError, ValueError) as error:
        return first_line(error, named=True)
