"""Linear layers in FP8, through torchao. A CPU emulates it.

Each token has its own scale and weight gradients stay in the compute type, so nothing depends on
which documents share a micro-batch.
"""

import copy
import importlib.util
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, nn

from hp_kernels.self_check import SelfCheck, random_tensors, require_close
from hp_mesh import MeshContext, traits_of


def convert_to_fp8(model: nn.Module, names: Collection[str], mesh: MeshContext) -> None:
    """Make the linear layers called `names` compute in FP8, in place, unless a rank's device cannot.

    Every rank calls it, before the model is sharded. Parameters and their names stay as they are.
    """
    if importlib.util.find_spec("torchao") is None:
        raise ModuleNotFoundError("FP8 needs torchao.\nInstall it with: pip install torchao", name="torchao")
    check = SelfCheck("FP8 is off on {0}, so no layer is rounded to it", _trial)
    if check.decide(mesh.device, ranks=mesh):
        _convert(model, set(names), mesh.device)


def _convert(model: nn.Module, names: Collection[str], device: torch.device) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    recipe = Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")
    config = replace(recipe, emulate=traits_of(device).is_host)
    convert_to_float8_training(model, module_filter_fn=lambda _, name: name in names, config=config)


@torch.enable_grad()
def _trial(device: torch.device) -> None:
    x, weight, grad_output = random_tensors(((37, 64), (32, 64), (37, 32)), device, torch.bfloat16)
    exact = nn.Sequential(layer := nn.Linear(64, 32, bias=False, device="meta"))
    layer.weight = nn.Parameter(weight)

    def results(model: nn.Module) -> tuple[Tensor, ...]:
        out = model(x.requires_grad_())
        return out, *torch.autograd.grad(out, (x, *model.parameters()), grad_output)

    _convert(rounded := copy.deepcopy(exact), ["0"], device)
    # Three bits of mantissa give an error of about 4%.
    require_close("an FP8 layer", results(rounded), results(exact), 0.08)
