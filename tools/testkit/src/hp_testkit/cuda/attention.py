"""Stand-ins for CUDA's attention kernels: their limits, masks and scratch memory, on the host's tensors."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_testkit.cuda.memory import Block
from hp_testkit.cuda.state import state

aten = torch.ops.aten
Run = tuple[slice, slice]  # one sequence's queries and keys


class _Mask(NamedTuple):
    """A query sees keys from `left` before its own to `right` after it; -1 is no limit."""

    left: int = -1
    right: int = -1
    left_from_top: bool = False  # Otherwise the last query's own key is the last key.
    right_from_top: bool = False

    def hidden(self, queries: int, keys: int) -> Tensor:
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        left, right = (ahead - (0 if top else keys - queries) for top in self[2:])
        return ((left < -self.left) & (self.left >= 0)) | ((right > self.right) & (self.right >= 0))


def _require(holds: object, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _scores(q: Tensor, k: Tensor, scale: float | None, mask: _Mask) -> Tensor:
    scores = torch.einsum("qhd,khd->hqk", q.float(), _for_each_head(k, q)) * (scale or q.shape[-1] ** -0.5)
    return scores.masked_fill_(mask.hidden(len(q), len(k)), -math.inf)


def _forward(q: Tensor, k: Tensor, v: Tensor, runs: Sequence[Run], *how: Any) -> tuple[Tensor, list[Tensor]]:
    """Return the output, and each sequence's log-sum-exp [heads, queries], which is +inf without a key."""
    out, sums = q.new_empty(*q.shape[:2], v.shape[2]), []
    for rows, keys in runs:
        scores = _scores(q[rows], k[keys], *how)
        sums.append(scores.logsumexp(-1))
        sums[-1].masked_fill_(sums[-1] == -math.inf, math.inf)
        out[rows] = torch.einsum(
            "hqk,khd->qhd", (scores - sums[-1][..., None]).exp(), _for_each_head(v[keys], q)
        )
    return out, sums


def _backward(
    tensors: Sequence[Tensor], sums: Sequence[Tensor], runs: Sequence[Run], scale: float | None, mask: _Mask
) -> list[Tensor]:
    grad, q, k, v, out = tensors
    dq, dk, dv = (torch.empty(one.shape, dtype=q.dtype) for one in (q, k, v))
    for (rows, keys), lse in zip(runs, sums, strict=True):
        p, slope = (_scores(q[rows], k[keys], scale, mask) - lse[..., None]).exp(), grad[rows].float()
        d_p = torch.einsum("qhd,khd->hqk", slope, _for_each_head(v[keys], q))
        d_scores = p * (d_p - (slope * out[rows]).sum(-1).T[..., None]) * (scale or q.shape[-1] ** -0.5)
        dq[rows] = torch.einsum("hqk,khd->qhd", d_scores, _for_each_head(k[keys], q))
        for total, weights, other in ((dk, d_scores, q[rows].float()), (dv, p, slope)):
            total[keys] = torch.einsum("hqk,qhd->khd", weights, other).unflatten(1, (k.shape[1], -1)).sum(2)
    return [dq, dk, dv]


def _runs(
    q: Tensor, k: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, max_q: int, max_k: int
) -> list[Run]:
    sides = []
    for tensor, bounds, most in ((q, cu_q, max_q), (k, cu_k, max_k)):
        assert bounds is not None, "only the variable-length form is emulated"
        _require(bounds.dtype == torch.int32, "cu_seqlens must have dtype int32")
        assert bounds[-1] == len(tensor) and bounds.diff().max() <= most, "the kernel would leave its memory"
        sides.append([slice(*run) for run in pairwise(bounds.tolist())])
    return list(zip(*sides, strict=True))


def _flash_mask(tensors: Sequence[Tensor], causal: bool, left: int | None, right: int | None) -> _Mask:
    q = tensors[0]
    _require(state.card.has_bf16, "FlashAttention only supports Ampere GPUs or newer.")
    _require(
        all(t.dtype == q.dtype and t.itemsize == 2 for t in tensors),
        "FlashAttention only support fp16 and bf16",
    )
    _require(q.shape[-1] <= 256, "FlashAttention only supports head dimension at most 256")
    _require(
        all(t.shape[-1] == q.shape[-1] for t in tensors) and not q.shape[-1] % 8,
        "head_size should be a multiple of 8",
    )
    _require(all(t.stride(-1) == 1 for t in tensors), "Input tensor must have contiguous last dimension")
    return _Mask(-1 if left is None else left, 0 if causal else -1 if right is None else right)


def flash_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> tuple[Tensor, ...]:
    *lengths, dropout, causal, _ = rest
    assert not dropout, "dropout is not emulated"
    mask = _flash_mask((q, k, v), causal, more.get("window_size_left"), more.get("window_size_right"))
    out, sums = _forward(q, k, v, _runs(q, k, *lengths), more.get("scale"), mask)
    return out, torch.cat(sums, 1), *(q.new_empty(0) for _ in range(3))


def flash_backward(*given: Any, **more: Any) -> tuple[Tensor, ...]:
    tensors, lse, lengths, causal = given[:5], given[5], given[6:10], given[11]
    q, k = tensors[1:3]
    mask = _flash_mask(tensors, causal, more.get("window_size_left"), more.get("window_size_right"))
    _require(
        state.card.trains_flash(q.shape[-1]), "Flash attention doesn't support training with this head_dim"
    )
    assert lse.is_contiguous(), "the kernel would misread the log-sum-exp"
    runs = _runs(q, k, *lengths)
    gradients = _backward(tensors, [lse[:, rows] for rows, _ in runs], runs, more.get("scale"), mask)
    # mha_varlen_bwd sums the queries' gradient in fp32, and expands those of grouped keys and values.
    row = q.shape[1] * q.shape[2]
    expanded = 2 * len(k) * row * q.itemsize if k.shape[1] < q.shape[1] else 0
    Block(4 * (len(q) + 128 * len(runs)) * row + expanded + sum(one.nbytes for one in gradients))
    return tuple(gradients)


def _efficient_mask(tensors: Sequence[Tensor], kind: int, window: int | None, *, backward: bool) -> _Mask:
    q = tensors[0]
    _require(state.card.has_bf16 or q.dtype != torch.bfloat16, "cutlass: no kernel found to launch!")
    _require(all(t.dtype == q.dtype and len(t) == 1 for t in tensors), "cu_seqlen only supports batch_size=1")
    # torch takes grouped queries only from 2.14 on, and hp admits earlier ones.
    _require(all(t.shape[2] == q.shape[2] for t in tensors), "Expected query.size(2) == key.size(2)")
    _require(
        all(t.stride(3) == 1 and not t.shape[3] * t.itemsize % 16 for t in tensors), "not correctly aligned"
    )
    _require(kind or not window, "LocalAttention only supported in causal mode")
    # kernel_backward.h measures a window from the first query and key, whatever the mask.
    return _Mask((window or 0) - 1, 0 if kind else -1, kind == 1 or backward, kind == 1)


def efficient_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: None, *rest: Any, **more: Any
) -> tuple[Any, ...]:
    lengths, dropout, kind = rest[:4], rest[4], rest[5]
    assert bias is None and not dropout, "neither is emulated"
    mask = _efficient_mask((q, k, v), kind, more.get("window_size"), backward=False)
    out, sums = _forward(q[0], k[0], v[0], _runs(q[0], k[0], *lengths), more.get("scale"), mask)
    padded = lengths[2] + -lengths[2] % 32
    # The kernel writes each sequence's own multiple of 32, and leaves the rest as it was.
    sums = [F.pad(own, (0, -own.shape[1] % 32), value=math.inf) for own in sums]
    lse = torch.stack([F.pad(own, (0, padded - own.shape[1]), value=math.nan) for own in sums])
    return out[None], lse, torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long), *lengths[2:]


def efficient_backward(*given: Any, **more: Any) -> tuple[Tensor, ...]:
    tensors, lengths, lse, kind = [*given[:4], given[5]], given[6:10], given[10], given[14]
    mask = _efficient_mask(tensors, kind, more.get("window_size"), backward=True)
    q, k, (max_q, max_k) = tensors[1][0], tensors[2][0], lengths[2:]
    _require(max_q <= len(q) and max_k <= len(k), "Invalid max_seqlen")
    runs = _runs(q, k, *lengths)
    sums = [own[:, : rows.stop - rows.start] for own, (rows, _) in zip(lse, runs, strict=True)]
    assert lse.is_contiguous() and not lse.shape[2] % 8, "LSE is not correctly aligned"
    gradients = _backward([one[0] for one in tensors], sums, runs, more.get("scale"), mask)
    # Every sequence has room for the longest one's gradient in fp32: `workspace_size` in kernel_backward.h.
    row = q.shape[1] * (q.shape[2] + -q.shape[2] % 64)
    Block(4 * len(runs) * (max_q + -max_q % 64) * row + sum(one.nbytes for one in gradients))
    return *(one[None] for one in gradients), q.new_empty(0)


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Take one launch where a fused kernel would, and else torch's composition, which holds the scores."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
    has_kernel = query.ndim == 4 and (state.card.has_bf16 or query.dtype != torch.bfloat16)
    if has_kernel and not dropout_p and query.shape[-1] == value.shape[-1] and query.numel():
        inputs = (one if one.stride(-1) == 1 else one.contiguous() for one in (query, key, value))
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        mask = attn_mask if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.ndim)]
        return fused(*inputs, 0.0, is_causal, attn_mask=mask, scale=scale)[0]  # type: ignore[no-any-return]
    given = query, key, value, attn_mask, dropout_p, is_causal
    return aten._scaled_dot_product_attention_math(*given, scale=scale, enable_gqa=enable_gqa)[0]  # type: ignore[no-any-return]
