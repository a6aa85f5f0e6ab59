"""The self-check of the device's grouped matmul, by which transformers runs all experts at once."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hp_kernels import SelfCheck, require_close
from hp_mesh import MeshContext
from hp_models._compat import experts_implementation, grouped_linear
from hp_models.architecture.packed import formats_of
from hp_parallel import is_expert_weight

_TOKENS_PER_EXPERT = (19, 0, 1, 45)


def check_grouped_matmul(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, mesh: MeshContext | None
) -> None:
    """Make the model's experts run one after the other if the grouped matmul fails on any rank."""
    packed = (stored for module in model.modules() for stored in formats_of(module).values())
    has_experts = any(len(stored.shape) == 3 for stored in packed) or any(
        is_expert_weight(name, parameter) for name, parameter in model.named_parameters()
    )
    if not has_experts or experts_implementation(model.config.get_text_config(decoder=True)) == "eager":
        return
    check = SelfCheck("grouped matmuls are off on {0}, which is slower", _trial)
    if not check.decide(device, dtype, ranks=mesh):
        model.set_experts_implementation("eager")


@torch.enable_grad()
def _trial(device: torch.device, dtype: torch.dtype) -> None:
    generator, tokens = torch.Generator().manual_seed(0), sum(_TOKENS_PER_EXPERT)
    x, weights, grad_output = (
        torch.randn(shape, generator=generator, device="cpu").to(device, dtype).requires_grad_()
        for shape in ((tokens, 32), (len(_TOKENS_PER_EXPERT), 48, 32), (tokens, 48))
    )
    ends = torch.tensor(_TOKENS_PER_EXPERT, device=device).cumsum(0, dtype=torch.int32)

    def with_gradients(out: Tensor) -> list[Tensor]:
        return [out, *torch.autograd.grad(out, (x, weights), grad_output)]

    one_by_one = torch.cat([own @ w.T for own, w in zip(x.split(_TOKENS_PER_EXPERT), weights, strict=True)])
    # An accelerator may multiply fp32 with fewer bits.
    tolerance = 2e-2 if dtype.itemsize == 2 else 2e-3
    found = with_gradients(grouped_linear(x, weights, ends))
    require_close("the kernel", found, with_gradients(one_by_one), tolerance)
