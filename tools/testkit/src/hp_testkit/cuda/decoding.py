"""hp's Triton kernels for generation: run by the interpreter where it is on, or else by stand-ins."""

import importlib
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_testkit.cuda import compiler
from hp_testkit.cuda.dispatch import replace_kernel


def install() -> None:
    if find_spec("hp_kernels") and find_spec("triton"):
        triton = importlib.import_module("hp_kernels.decoding.attention_cuda").triton
        importlib.import_module("hp_kernels.decoding.layers_cuda")
        for op, stand_in, launches in (
            (torch.ops.hp.paged_attention.default, _attention, 2),
            (torch.ops.hp.rms_norm.default, _rms_norm, 1),
            (torch.ops.hp.gated_activation.default, _gated_activation, 1),
            (torch.ops.hp.rope.default, _rope, 1),
            (torch.ops.hp.log_softmax.default, _log_softmax, 2),
        ):
            compute = partial(_interpreted, op) if triton.knobs.runtime.interpret else stand_in
            replace_kernel(op, compute, launches)


def _interpreted(op: Any, *given: Any) -> Any:
    with compiler.inside_an_operator():
        return op(*given)


def _attention(query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    """Like the kernels, it reads the rows' lengths from memory each time that it runs."""
    layout = importlib.import_module("hp_kernels.decoding.pages")
    positions, starts, pages, _, _, sinks, scale, window, chunked, softcap, _ = rest
    table = layout.PageTable(positions, starts, pages, int(positions.max()) // layout.PAGE + 1)
    scoring = layout.Scoring(scale, window or None, chunked, softcap or None, sinks)
    out: Tensor = layout.attend_in_torch(query, key, value, layout.Pages(keys, values), table, scoring)
    return out.contiguous()


def _rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float() + offset, eps).to(x.dtype).contiguous()


def _gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    active = F.silu(gate.float()) if activation == "silu" else F.gelu(gate.float(), approximate="tanh")
    return (active * up).to(gate.dtype).contiguous()


def _rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    turned = importlib.import_module("hp_kernels.cpu.tokenwise").rotate_half
    cos, sin = cos.float()[:, :, None], sin.float()[:, :, None]
    return tuple((x * cos + turned(x) * sin).to(x.dtype).contiguous() for x in (query, key))


def _log_softmax(logits: Tensor) -> Any:
    return importlib.import_module("hp_kernels.decoding.choice").plain_log_softmax(logits)
