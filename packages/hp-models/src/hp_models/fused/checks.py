"""The self-checks of every kernel that a model will use, which all ranks run together."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hp_kernels import FusedCrossEntropy, SelfCheck, check_attention, check_cpu_layers, require_close
from hp_losses import use_head_kernel
from hp_mesh import Axis, MeshContext, traits_of
from hp_models._compat import experts_implementation
from hp_models.architecture.families import Family, size_in
from hp_models.architecture.grouped import grouped_linear, pin_grouped_experts
from hp_models.architecture.packed import formats_of
from hp_parallel import is_expert_weight

# hp-losses depends on no other package, so it is given the kernel here.
use_head_kernel(_HEAD_KERNEL := FusedCrossEntropy())

_TOKENS_PER_EXPERT = (19, 0, 1, 45)  # in the grouped matmul's trial


def check_model_kernels(
    model: PreTrainedModel,
    device: torch.device,
    dtype: torch.dtype,
    mesh: MeshContext | None,
    *,
    packed: bool,
    chunked_head: bool,
) -> None:
    """Turn off, on all ranks, each kernel that fails on one. `model` is still whole on every rank.

    The sizes are read from the config. A layer with other sizes has its kernel checked on first use.
    """
    _check_grouped_matmul(model, device, dtype, mesh)
    if traits_of(device).is_host:
        check_cpu_layers(mesh)
    family, text = Family.of(model.config), model.config.get_text_config(decoder=True)
    if packed:
        heads = size_in(text, "num_attention_heads", default=1)
        check_attention(
            device,
            dtype,
            group_size=max(heads // size_in(text, "num_key_value_heads", default=heads), 1),
            head_dim=family.head_dim,
            value_dim=size_in(text, "v_head_dim", default=family.head_dim),
            windowed=size_in(text, "sliding_window", default=0) > 0,
            mesh=mesh,
        )
    if chunked_head:
        tp = mesh.tp if mesh else Axis()
        columns = len(tp.share(family.vocab_size))
        _HEAD_KERNEL.check(device, dtype, columns, family.logit_scale, family.logit_softcap, mesh=mesh)


def _check_grouped_matmul(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, mesh: MeshContext | None
) -> None:
    """Make the model's experts run one after the other if the grouped matmul fails on any rank."""
    packed = (stored for module in model.modules() for stored in formats_of(module).values())
    has_experts = any(len(stored.shape) == 3 for stored in packed) or any(
        is_expert_weight(name, parameter) for name, parameter in model.named_parameters()
    )
    if not has_experts or experts_implementation(model.config.get_text_config(decoder=True)) == "eager":
        return
    check = SelfCheck("grouped matmuls are off on {0}, which is slower", _try_grouped_matmul)
    if not check.decide(device, dtype, ranks=mesh):
        model.set_experts_implementation("eager")
    else:
        pin_grouped_experts(model.config.get_text_config(decoder=True), device, dtype)


@torch.enable_grad()
def _try_grouped_matmul(device: torch.device, dtype: torch.dtype) -> None:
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
