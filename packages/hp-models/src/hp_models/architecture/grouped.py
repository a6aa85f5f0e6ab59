"""transformers' grouped experts with hp's matmul in them, on a CPU and on GPUs where torch's would wait."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from hp_kernels import fused_grouped_linear, grouped_matmul, torch_reads_group_sizes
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


def _cpu_linear(
    x: Tensor, weights: Tensor, ends: Tensor, *, bias: Tensor | None, is_transposed: bool
) -> Tensor:
    out = fused_grouped_linear(x.to(weights.dtype), weights, ends, transposed=is_transposed)
    return out if bias is None else (out + bias).to(out.dtype)


_ON_A_CPU = with_globals(_compat.grouped_experts_forward, {_compat.GROUPED_LINEAR: _cpu_linear})


def fused_experts(module: Any, *args: Tensor, **kwargs: Tensor) -> Any:
    """Run transformers' stacked experts. A replay and a dry run have to see torch's own grouped matmul."""
    tokens, *_ = *args, *kwargs.values()
    is_plain = type(tokens) is Tensor and tokens.is_cpu and torch.is_grad_enabled()
    is_grouped = _compat.experts_implementation(module.config) == "grouped_mm"
    return (_ON_A_CPU if is_plain and is_grouped else type(module).forward)(module, *args, **kwargs)


def pin_grouped_experts(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Settle "auto", under which transformers may copy an expert for each token. That is not planned for."""
    if _compat.experts_implementation(config) in ("auto", "grouped_mm"):
        waits = torch_reads_group_sizes(device, dtype)
        _compat.set_experts_implementation(config, _WITHOUT_WAITS if waits else "grouped_mm")


_compat.ExpertsInterface.register(
    _WITHOUT_WAITS, with_globals(_compat.grouped_experts_forward, {_compat.GROUPED_LINEAR: grouped_linear})
)
