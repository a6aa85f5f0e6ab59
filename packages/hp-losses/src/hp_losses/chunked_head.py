"""The output head and cross-entropy in one pass, a chunk of rows at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from hp_losses._compat import assert_without_waiting, is_fake, is_in_torch_dispatch_mode
from hp_losses.distillation import Teacher, divergence_and_gradient
from hp_losses.logits_loss import HeadOptions, loss_and_gradient
from hp_losses.vocab_parallel import VocabShard, own_columns

# A CPU turns so many logits into gradients at once, so that the fp32 copies stay in its cache.
_CPU_BLOCK = 1 << 20
# Elsewhere, a divergence is taken over so many at once, since it makes several fp32 copies.
_DIVERGENCE_BLOCK = 1 << 25
# A GPU's chunk holds so many bytes of logits.
_GPU_CHUNK_BYTES = 1 << 29
# A GPU's fast matmuls need rows of a multiple of 16 bytes, which a grown vocabulary's logits may not have.
_ALIGNMENT, _UNALIGNED_IS_SLOW = 8, ("cuda",)
_UNSCALED = "head_gradient has gained the unscaled total's gradient; scale `weights` instead"

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
AddProduct = Callable[[Tensor, Tensor, Tensor], object]


class TokenLoss(NamedTuple):
    """The result of `chunked_cross_entropy`."""

    total: Tensor  # the weighted sum, z-loss included: a differentiable fp32 scalar
    per_row: Tensor  # [rows] each row's cross-entropy before weighting, detached
    z_term: Tensor  # the z-loss's part of `total`, or with a teacher the divergence's; detached


def chunked_cross_entropy(
    hidden: Tensor,
    head_weight: Tensor,
    targets: Tensor,
    weights: Tensor,
    *,
    bias: Tensor | None = None,
    added: tuple[Tensor, Tensor] | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    shard: VocabShard | None = None,
    chunk_rows: int | None = None,
    head_gradient: Tensor | None = None,
    linear: Linear | None = None,
    add_product: AddProduct | None = None,
    teacher: Teacher | None = None,
) -> TokenLoss:
    """Return the cross-entropy of `softcap * tanh(scale * (hidden @ head_weight.T + bias) / softcap)`.

    `hidden` is [rows, width], the supervised rows only; `head_weight` [vocabulary, width];
    `targets` and `weights` [rows]. `added` is token ids [n] and values [rows, n] that join their logits
    like the bias. Gradients are computed beside the loss, so no more than `chunk_rows` rows of logits
    ever exist and none is computed twice.

    With `shard`, `head_weight` and `bias` are this rank's part. Every rank gets the whole loss, and
    the gradients of `hidden` and `added` are shares that add up over the ranks.

    With `teacher`, the total is the weighted sum of the rows' divergences from it, and the cross-entropy
    counts only `teacher.sft_weight` times. The teacher's logits are made in the same chunks.

    That is for eager code only, and three more arguments for that or `make_fx`, which records a function by
    its module and name. `linear` makes the logits in place of `F.linear`.
    `head_gradient` is an fp32 sum that gains the head's gradient at once, so that this takes no memory of its
    own; the total must then enter the loss unscaled. `add_product(total, a, b)` adds `a @ b` to an fp32 sum;
    with it, `linear` makes the gradient of `hidden` too.
    """
    if hidden.ndim != 2 or not targets.shape == weights.shape == hidden.shape[:1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (hidden, targets, weights))
        raise ValueError(f"expected hidden [rows, width], targets [rows] and weights [rows]; got {shapes}")
    if teacher and (label_smoothing or z_loss or len(teacher.hidden) != len(hidden)):
        raise ValueError("a teacher needs a hidden state for each row, and no label_smoothing or z_loss")
    start, size = (shard.start, shard.size) if shard else (0, head_weight.shape[0])
    chunk_rows = chunk_rows or _default_chunk_rows(hidden, size)
    columns = values = None
    if added is not None:
        owned, columns = own_columns(added[0], start, head_weight.shape[0])
        values = added[1] * owned
    wanted = head_weight.shape, torch.float32
    if head_gradient is not None and (head_gradient.shape, head_gradient.dtype) != wanted:
        raise ValueError(f"head_gradient must be fp32, with the head's shape {tuple(head_weight.shape)}")
    learned = [hidden, head_weight, bias, values]
    if not torch.is_grad_enabled():
        learned = [None if tensor is None else tensor.detach() for tensor in learned]
    group = (shard.group.group_name, shard.group.size()) if shard else ("", 1)
    options = HeadOptions(scale, softcap, label_smoothing, z_loss, *group, start, size, chunk_rows)
    eager_only = linear, add_product, teacher
    given = (*learned, columns, targets, weights.float(), head_gradient, eager_only, options)
    return TokenLoss(*_ChunkedHead.apply(*given))


def head_workspace(arguments: Mapping[str, Any], *, on_cpu: bool) -> list[int]:
    """Return the size in bytes of each temporary buffer in one call of the operator `hp::chunked_head`.

    `arguments` maps its argument names to their values. The tensors may be fake and on the CPU whichever
    device is meant, so `on_cpu` says which it is.
    """
    head, rows = arguments["head"], len(arguments["hidden"])
    row_bytes = len(head) * head.element_size()
    chunk_rows = max(arguments["chunk_rows"], 0 if on_cpu else _GPU_CHUNK_BYTES // row_bytes)
    logits = min(rows, chunk_rows) * row_bytes
    sizes = [logits]
    if head.element_size() < 4 and (arguments["group"] or not on_cpu):
        sizes.append(2 * logits)  # their copy in fp32
    if arguments["needed"][1] and rows > chunk_rows:
        sizes.append(4 * head.numel())  # the fp32 sum of the chunks' weight gradients
    return sizes


def _default_chunk_rows(hidden: Tensor, vocab_size: int) -> int:
    """Return a chunk's rows. Each chunk rewrites the head's gradient, which on a GPU costs 500 rows' time."""
    fitting = _GPU_CHUNK_BYTES // (vocab_size * hidden.element_size()) if hidden.is_cuda else 0
    return max(fitting // 512, 1) * 512


class _ChunkedHead(torch.autograd.Function):
    """Its forward computes the gradients too, and its backward only scales them."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        *tensors, weights, head_sum, (linear, add_product, teacher), options = arguments
        needed, head_sum = ctx.needs_input_grad[:4], head_sum if ctx.needs_input_grad[1] else None
        if head_sum is None and linear is None and teacher is None:
            losses, lse, *gradients = _as_one_operator(*tensors, weights, needed, *options)
        elif get_proxy_mode() and teacher is None:
            names = (f"{one.__module__}:{one.__name__}" if one else "" for one in (linear, add_product))
            losses, lse, *gradients = _as_one_operator(*tensors, weights, needed, *options, head_sum, *names)
        else:
            losses, lse, *gradients = _in_chunks(
                tensors, weights, needed, options, head_sum, linear or F.linear, add_product, teacher
            )
        ctx.summed = head_sum is not None
        ctx.save_for_backward(*gradients)
        term = lse.dot(weights) if teacher else options.z_loss * lse.square().dot(weights)
        ctx.mark_non_differentiable(losses, term)
        cross_entropy = losses.dot(weights)
        return (teacher.sft_weight * cross_entropy if teacher else cross_entropy) + term, losses, term

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # Scaling costs a pass over the head's gradient. Eagerly on a CPU, the look at the factor is free.
        as_saved = (
            grad_total.is_cpu
            and not is_in_torch_dispatch_mode()
            and type(grad_total) is Tensor
            and grad_total.item() == 1
        )
        if ctx.summed and not grad_total.is_cpu:
            assert_without_waiting(grad_total == 1, _UNSCALED)
        elif ctx.summed and not (as_saved or is_in_torch_dispatch_mode()):
            raise RuntimeError(_UNSCALED)
        gradients = (gradient if as_saved else gradient * grad_total for gradient in ctx.saved_tensors)
        owed = list(ctx.needs_input_grad[:4])
        owed[1] = owed[1] and not ctx.summed
        return *(next(gradients) if needed else None for needed in owed), *[None] * 6


# As one operator, a graph captures it for any number of rows.
@torch.library.custom_op("hp::chunked_head", mutates_args=())
def _as_one_operator(
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    values: Tensor | None,
    columns: Tensor | None,
    targets: Tensor,
    weights: Tensor,
    needed: Sequence[bool],
    scale: float,
    softcap: float | None,
    label_smoothing: float,
    z_loss: float,
    group: str,
    ranks: int,
    vocab_start: int,
    vocab_size: int,
    chunk_rows: int,
    head_sum: Tensor | None = None,  # It is added to, which a tracer must not know, or it would copy it.
    linear: str = "",
    add_product: str = "",
) -> list[Tensor]:
    options = HeadOptions(
        scale, softcap, label_smoothing, z_loss, group, ranks, vocab_start, vocab_size, chunk_rows
    )
    tensors = hidden, head, bias, values, columns, targets
    multiply, add = (resolve_name(name) if name else None for name in (linear, add_product))
    return _in_chunks(tensors, weights, needed, options, head_sum, multiply or F.linear, add)


def _in_chunks(
    tensors: Sequence[Any],
    weights: Tensor,
    needed: Sequence[bool],
    options: HeadOptions,
    head_sum: Tensor | None,
    linear: Linear,
    add_product: AddProduct | None = None,
    teacher: Teacher | None = None,
) -> list[Tensor]:
    """Return each row's loss and log-sum-exp, then the first four tensors' `needed` gradients.

    With a teacher, the divergence stands in place of the log-sum-exp. The head's gradient is left out if it
    was added to `head_sum`.
    """
    (hidden, head, bias, values, columns, targets), chunk_rows = tensors, options.chunk_rows
    if hidden.is_cpu and len(hidden):
        # A short last chunk would read the whole head for a few rows.
        chunk_rows = math.ceil(len(hidden) / math.ceil(len(hidden) / chunk_rows))
    losses, lse = weights.new_empty(weights.shape), weights.new_empty(weights.shape)
    grad_hidden = hidden.new_empty(hidden.shape) if needed[0] else None
    grad_values = values.new_empty(values.shape) if values is not None and needed[3] else None
    grad_head, grad_bias, first_id = head_sum, None, options.vocab_start
    on_real_cpu = hidden.is_cpu and not is_fake(hidden)
    # Each block of a shard would cost a collective, and a run on fake tensors pays for each call.
    in_blocks = on_real_cpu and not options.group
    block_rows = max(1, _CPU_BLOCK // len(head)) if in_blocks else chunk_rows
    if teacher and not in_blocks:
        block_rows = max(1, _DIVERGENCE_BLOCK // options.vocab_size)
    aligned, parts = len(head) - len(head) % _ALIGNMENT, [slice(None)]
    if 0 < aligned < len(head) and hidden.device.type in _UNALIGNED_IS_SLOW:
        parts = [slice(aligned), slice(aligned, None)]
    if needed[1] and grad_head is None and (len(parts) > 1 or (add_product and len(hidden) > chunk_rows)):
        grad_head = head.new_zeros(head.shape, dtype=torch.float32)
    for start in range(0, max(len(hidden), 1), chunk_rows):
        rows = slice(start, start + chunk_rows)
        logits = (
            linear(hidden[rows], head, bias) if len(parts) == 1 else _aligned(hidden[rows], head, bias, parts)
        )
        if values is not None and columns is not None:
            logits.index_add_(1, columns, values[rows])
        taught = teacher.logits(rows, slice(first_id, first_id + len(head)), linear) if teacher else None
        for block in (slice(at, at + block_rows) for at in range(0, max(len(logits), 1), block_rows)):
            wanted = targets[rows][block], weights[rows][block] if any(needed) else None
            if teacher and taught is not None:
                found = divergence_and_gradient(logits[block], taught[block], *wanted, teacher, options)
            else:
                found = loss_and_gradient(logits[block], *wanted, options)
            losses[rows][block], lse[rows][block] = found
        if grad_hidden is not None:
            multiply = linear if add_product else F.linear
            grad_hidden[rows] = multiply(logits[:, parts[0]], head[parts[0]].T, None)
            for tail in parts[1:]:
                grad_hidden[rows].addmm_(logits[:, tail], head[tail])
        if needed[1] and grad_head is not None and (add_product or len(parts) > 1):
            for part in parts:
                (add_product or _add_in_place)(grad_head[part], logits[:, part].T, hidden[rows])
        elif needed[1]:
            grad_head = _add_product(grad_head, logits.T, hidden[rows], in_blocks=on_real_cpu)
        if needed[2]:
            grad_bias = _add(grad_bias, logits.sum(0, dtype=torch.float32))
        if grad_values is not None:
            grad_values[rows] = logits[:, columns]
        del logits, taught  # before the next chunk's are made
    grad_head = grad_head if head_sum is None else None
    grad_head, grad_bias = (None if g is None else g.to(head.dtype) for g in (grad_head, grad_bias))
    gradients = grad_hidden, grad_head, grad_bias, grad_values
    return [losses, lse, *(gradient for gradient in gradients if gradient is not None)]


@_as_one_operator.register_fake
def _fake_results(*arguments: Any) -> list[Tensor]:
    weights, needed = arguments[6], list(arguments[7])
    needed[1] &= not any(isinstance(head_sum, Tensor) for head_sum in arguments[8:])
    learned = [tensor for tensor, wanted in zip(arguments[:4], needed, strict=True) if wanted]
    return [tensor.new_empty(tensor.shape) for tensor in (weights, weights, *learned)]


def _aligned(hidden: Tensor, head: Tensor, bias: Tensor | None, parts: Sequence[slice]) -> Tensor:
    """Return the logits as a view of padded rows. Only the last part, a few words, is slow."""
    logits = hidden.new_empty(len(hidden), len(head) + -len(head) % _ALIGNMENT)[:, : len(head)]
    for part in parts:
        if bias is None:
            torch.mm(hidden, head[part].T, out=logits[:, part])
        else:
            torch.addmm(bias[part], hidden, head[part].T, out=logits[:, part])
    return logits


def _add_in_place(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.add_(left @ right)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, *, in_blocks: bool) -> Tensor:
    """Add `left @ right` to a sum in fp32."""
    if total is not None and left.dtype == torch.float32:
        return total.addmm_(left, right)
    if total is None or not in_blocks:
        return _add(total, left @ right)
    # Whole, the product and its copy in fp32 would take 6 bytes for each of the head's weights.
    total, rows = total.float(), max(1, 2 * _CPU_BLOCK // right.shape[1])
    for part, own in zip(total.split(rows), left.split(rows), strict=True):
        part.add_(own @ right)
    return total


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    """Sum in fp32, without the conversion where there is only one term."""
    return term if total is None else total.float().add_(term)
