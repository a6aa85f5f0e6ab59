"""transformers' grouped experts with hp's matmul in them, on the GPUs where torch's makes the host wait."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from hp_kernels import grouped_matmul, torch_reads_group_sizes
from hp_models import _compat
from hp_models.architecture.rebinding import with_globals

_WITHOUT_WAITS = "hp_grouped_mm"


def grouped_linear(
    x: Tensor, weights: Tensor, ends: Tensor, *, bias: Tensor | None = None, is_transposed: bool = False
) -> Tensor:
    """Apply `weights` [experts, out, in] to the runs of `x` that end at `ends`, and add each row's `bias`."""
    if not torch_reads_group_sizes(weights.device, weights.dtype):
        return _compat.grouped_linear(x, weights, ends, bias=bias, is_transposed=is_transposed)
    out = grouped_matmul(x.to(weights.dtype), weights if is_transposed else weights.mT, ends)
    return out if bias is None else (out + bias).to(out.dtype)


def pin_grouped_experts(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Settle "auto", under which transformers may copy an expert for each token. That is not planned for."""
    if _compat.experts_implementation(config) in ("auto", "grouped_mm"):
        waits = torch_reads_group_sizes(device, dtype)
        _compat.set_experts_implementation(config, _WITHOUT_WAITS if waits else "grouped_mm")


_compat.ExpertsInterface.register(
    _WITHOUT_WAITS, with_globals(_compat.grouped_experts_forward, {_compat.GROUPED_LINEAR: grouped_linear})
)
