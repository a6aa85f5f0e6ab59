"""The device's grouped matmul, which runs all experts at once, is tried before a model relies on it."""

import warnings

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from transformers import PreTrainedModel
from transformers.integrations import moe

from hp_models.errors import first_line

_ROWS = (19, 0, 1, 45)  # of each expert


def check_grouped_matmul(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
    """If it fails, the model's experts run one after the other."""
    stacked = any(p.ndim == 3 and "expert" in name for name, p in model.named_parameters())
    if not stacked or model.config.get_text_config(decoder=True)._experts_implementation == "eager":
        return
    # The trial needs real values, also in a dry run.
    with _disable_current_modes(), torch.enable_grad():
        problem = _problem(device, dtype)
    if problem:
        warnings.warn(f"grouped matmuls are off on {device}, which is slower: {problem}", stacklevel=1)
        model.set_experts_implementation("eager")


def _problem(device: torch.device, dtype: torch.dtype) -> str | None:
    generator, shapes = (
        torch.Generator().manual_seed(0),
        ((sum(_ROWS), 32), (len(_ROWS), 48, 32), (sum(_ROWS), 48)),
    )
    x, weights, slope = (
        torch.randn(s, generator=generator).to(device, dtype).requires_grad_() for s in shapes
    )
    ends = torch.tensor(_ROWS, device=device).cumsum(0, dtype=torch.int32)

    def with_gradients(out: Tensor) -> list[Tensor]:
        return [one.float() for one in (out, *torch.autograd.grad(out, (x, weights), slope))]

    expected = with_gradients(
        torch.cat([rows @ w.T for rows, w in zip(x.split(_ROWS), weights, strict=True)])
    )
    try:
        found = with_gradients(moe._grouped_linear(x, weights, ends))
    except RuntimeError as error:
        return first_line(error)
    # An accelerator may multiply fp32 with fewer bits.
    tolerance = 2e-2 if dtype.itemsize == 2 else 2e-3
    same = all((a - b).norm() <= tolerance * b.norm() for a, b in zip(found, expected, strict=True))
    return None if same else "they give other results than one matmul for each expert"
