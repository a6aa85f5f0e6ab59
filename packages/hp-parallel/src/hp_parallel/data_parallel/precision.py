"""The type in which each parameter is held and computes."""

import torch
from torch import Tensor, nn

_MARK = "_hp_fp32_parameters"


def keep_in_fp32(module: nn.Module, name: str) -> None:
    """Make the parameter `name` of `module` compute in fp32 whatever the compute type, trained or frozen.

    Call it before `distribute`. The mark is on the submodule that owns the parameter, so it survives
    `copy.deepcopy`, new storage for the parameter, and an adapter around that submodule.
    """
    module.get_parameter(name)  # This raises if the name is wrong.
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    setattr(owner, _MARK, frozenset({key, *getattr(owner, _MARK, ())}))


def fp32_parameters(module: nn.Module) -> set[nn.Parameter]:
    """Return the parameters of `module` and its submodules that `keep_in_fp32` has marked."""
    return {
        parameter
        for owner in module.modules()
        for key, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        if key in getattr(owner, _MARK, ())
    }


def compute_dtypes(module: nn.Module, dtype: torch.dtype) -> dict[nn.Parameter, torch.dtype]:
    """Return the type in which each parameter computes, which is `dtype` for the unmarked floating ones."""
    chosen = {p: dtype if p.is_floating_point() else p.dtype for p in module.parameters()}
    return chosen | dict.fromkeys(fp32_parameters(module), torch.float32)


def cast_for_sharding(module: nn.Module, dtype: torch.dtype) -> None:
    """Hold the trainable parameters in fp32, and the frozen ones in the type in which they compute."""
    for parameter, computes_in in compute_dtypes(module, dtype).items():
        held_in = torch.float32 if parameter.requires_grad else computes_in
        replace_data(parameter, parameter.detach().to(held_in).contiguous())


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Give a parameter other storage. The object stays, so tied parameters stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(data, requires_grad=parameter.requires_grad))


def materialize(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a tensor's values on `device` in `dtype`, or empty storage there if it is on `meta`."""
    if tensor.is_meta:
        return torch.empty(tensor.shape, device=device, dtype=dtype)
    return tensor.detach().to(device, dtype).contiguous()
