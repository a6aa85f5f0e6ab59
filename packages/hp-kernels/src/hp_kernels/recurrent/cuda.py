"""The same forms through the CUDA kernels of flash-linear-attention and mamba-ssm, where they are installed.

Only fla's convolution has run on a GPU. Each kernel is compared with the chunked form before it is used.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hp_kernels.attention.ranges import document_ranges
from hp_kernels.recurrent.op import recurrence
from hp_kernels.recurrent.segments import Segments, chunks_of, segments_of, whole_documents, with_halos
from hp_kernels.self_check import SelfCheck, random_tensors, require_close
from hp_mesh import traits_of

_INSTALL = {
    "fla": "install the app's extra hybrid, or run pip install fla-core",
    "mamba_ssm": "run pip install --no-build-isolation mamba-ssm",
}
_TOLERANCE = 0.03


def takes(device: torch.device, dtype: torch.dtype, form: str) -> bool:
    """Return whether a form's kernel is meant for a device and a compute type."""
    if not (traits_of(device).cuda_libraries and dtype.itemsize == 2):
        return False
    # The others are in Triton, whose matmuls use no tensor cores before Ampere.
    return form == "selective scan" or torch.cuda.get_device_capability(device) >= (8,)


def run(form: str, inputs: Sequence[Tensor], ranges: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute what `recurrence` would, with the matmuls in `dtype`."""
    return _KERNELS[form](segments_of(ranges, len(inputs[0])), dtype, *inputs).to(inputs[0].dtype)


def _imported(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{error.name} is missing; {_INSTALL[module.partition('.')[0]]}") from None


def _convolution(
    segments: Segments, _: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor, *, silu: bool
) -> Tensor:
    gather = with_halos(segments, weight.shape[2] - 1, x.device)
    kernel = _imported("fla.modules.causal_conv1d", "causal_conv1d")
    out, *_rest = kernel(gather.forward(x)[None], weight[0], bias[0], activation="silu" if silu else None)
    return gather.back(out[0])


def _linear_attention(
    segments: Segments, dtype: torch.dtype, v: Tensor, q: Tensor, k: Tensor, g: Tensor
) -> Tensor:
    kernel = partial(_imported("fla.ops.simple_gla", "chunk_simple_gla"), scale=1.0)
    return _in_waves(segments, kernel, *_for_each_head(dtype, q, k, v), g[..., 0].float())


def _delta_rule(
    segments: Segments,
    dtype: torch.dtype,
    v: Tensor,
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    unit: bool,
) -> Tensor:
    if g.shape[2] == 1:
        kernel, g = _imported("fla.ops.gated_delta_rule", "chunk_gated_delta_rule"), g[..., 0]
    else:
        kernel = _imported("fla.ops.kda", "chunk_kda")
    kernel = partial(kernel, use_qk_l2norm_in_kernel=unit)
    return _in_waves(segments, kernel, *_for_each_head(dtype, q, k, v), g.float(), beta[..., 0])


def _selective_scan(
    segments: Segments, dtype: torch.dtype, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor
) -> Tensor:
    """This kernel takes no initial state, so each document scans its shared prefix again."""
    kernel = _imported("mamba_ssm.ops.selective_scan_interface", "selective_scan_fn")
    gather, lengths = whole_documents(segments, x.device)
    documents = (gather.forward(t.flatten(1).to(dtype)).T[None].split(lengths, 2) for t in (x, dt, b, c))
    outputs = [kernel(x, dt, a[0].float(), b, c) for x, dt, b, c in zip(*documents, strict=True)]
    return gather.back(torch.cat(outputs, 2)[0].T)


def _for_each_head(dtype: torch.dtype, *tensors: Tensor) -> list[Tensor]:
    heads = tensors[-1].shape[1]
    return [
        x.to(dtype) if x.shape[1] == heads else x.to(dtype).repeat_interleave(heads // x.shape[1], 1)
        for x in tensors
    ]


def _in_waves(segments: Segments, kernel: Callable[..., tuple[Tensor, Tensor]], *tensors: Tensor) -> Tensor:
    """Call the kernel on all segments of one depth at a time, each from its parent's final state."""
    chunks, state, outputs = chunks_of(segments, None, tensors[0].device), None, list[Tensor]()
    # Without shared prefixes there is one wave, in the tokens' own order.
    shares, sizes = len(chunks.waves) > 1, [sum(wave.lengths) for wave in chunks.waves]
    parts = (x.index_select(0, chunks.gather.rows).split(sizes) if shares else [x] for x in tensors)
    for wave, *own in zip(chunks.waves, *parts, strict=True):
        if state is not None:
            state = state[: wave.size] if wave.parents is None else state.index_select(0, wave.parents)
        cu_seqlens = torch.tensor([0, *accumulate(wave.lengths)], device="cpu")
        out, state = kernel(
            *(x[None] for x in own),
            initial_state=state,
            output_final_state=wave.continued > 0,
            cu_seqlens=cu_seqlens.to(own[0].device, non_blocking=True),
            cu_seqlens_cpu=cu_seqlens,
        )
        outputs.append(out[0])
    return chunks.gather.back(torch.cat(outputs)) if shares else outputs[0]


_KERNELS: dict[str, Callable[..., Tensor]] = {
    "convolution": partial(_convolution, silu=False),
    "convolution and SiLU": partial(_convolution, silu=True),
    "linear attention": _linear_attention,
    "delta rule": partial(_delta_rule, unit=False),
    "delta rule on unit vectors": partial(_delta_rule, unit=True),
    "selective scan": _selective_scan,
}


@torch.enable_grad()
def _trial(form: str, device: torch.device, dtype: torch.dtype, *widths: tuple[int, ...]) -> None:
    """Compare the output and every gradient, on documents that branch twice. `widths` follow the heads."""
    bounds, shared = torch.tensor([0, 150, 220, 225, 260]), torch.tensor([0, 70, 90, 0])
    ranges, tokens, heads = document_ranges(bounds, shared=shared), 260, 64 if not widths[0] else 2
    shapes = [[tokens, heads, *width] for width in widths]
    if form.startswith("convolution"):
        shapes[1][0] = shapes[2][0] = 1
    elif form == "selective scan":
        shapes[2][0] = shapes[3][1] = shapes[4][1] = 1
    *inputs, grad_output = random_tensors([*shapes, shapes[0]], device, dtype)
    if form == "selective scan":
        inputs[1:3] = inputs[1].sigmoid(), -inputs[2].abs()
    elif not form.startswith("convolution"):
        # Keys of about unit length and a slow decay keep the state bounded and far-reaching.
        inputs[2] = inputs[2] * widths[2][0] ** -0.5
        inputs[3:] = -0.05 * inputs[3].abs(), *map(Tensor.sigmoid, inputs[4:])
    inputs = [x.requires_grad_() for x in inputs]
    # The first use may come inside a checkpointed block, which must not count what this saves.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        outputs = run(form, inputs, ranges, dtype), recurrence(form, inputs, ranges)
        found, expected = ([out, *torch.autograd.grad(out, inputs, grad_output)] for out in outputs)
    require_close("it", found, expected, _TOLERANCE)


CHECKS = {
    form: SelfCheck(f"the CUDA kernel of the {form} is off, which is slower", partial(_trial, form))
    for form in _KERNELS
}
