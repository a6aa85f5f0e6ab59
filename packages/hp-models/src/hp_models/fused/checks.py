"""The self-checks of every kernel that a model will use, which all ranks run together."""

import torch
from transformers import PreTrainedModel

from hp_kernels import FusedCrossEntropy, check_attention, check_cpu_layers
from hp_losses import use_head_kernel
from hp_mesh import Axis, MeshContext
from hp_models.architecture.families import Family
from hp_models.fused.grouped_mm import check_grouped_matmul

# hp-losses depends on no other package, so it is given the kernel here.
use_head_kernel(_HEAD_KERNEL := FusedCrossEntropy())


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
    check_grouped_matmul(model, device, dtype, mesh)
    if device.type == "cpu":
        check_cpu_layers(mesh)
    if packed:
        _check_attention(model, device, dtype, mesh)
    if chunked_head:
        family, tp = Family.of(model.config), mesh.tp if mesh else Axis()
        columns = len(tp.share(family.vocab_size))
        _HEAD_KERNEL.check(device, dtype, columns, family.logit_scale, family.logit_softcap, mesh=mesh)


def _check_attention(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, mesh: MeshContext | None
) -> None:
    # A setting that single layers override cannot be read as an attribute.
    text = model.config.get_text_config(decoder=True)
    settings, aliases = vars(text), text.attribute_map

    def size(*keys: str, default: int) -> int:
        """Families name their sizes differently, and some give a list with one for each layer."""
        values = (settings.get(aliases.get(key, key)) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), default)

    heads = size("num_attention_heads", default=1)
    head_dim = size("qk_head_dim", "head_dim", default=size("hidden_size", default=64) // heads)
    check_attention(
        device,
        dtype,
        group_size=max(heads // size("num_key_value_heads", default=heads), 1),
        head_dim=head_dim,
        value_dim=size("v_head_dim", default=head_dim),
        windowed=size("sliding_window", default=0) > 0,
        mesh=mesh,
    )
