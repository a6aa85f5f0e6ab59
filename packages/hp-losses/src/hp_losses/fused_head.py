"""From logits to their gradient in two kernels that Inductor writes, with no fp32 copy of the logits."""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hp_losses.vocab_parallel import own_columns

if TYPE_CHECKING:
    from hp_losses.chunked_head import _Settings

Step = Callable[[Tensor, Tensor, Tensor | None, "_Settings"], tuple[Tensor, Tensor]]

_DEVICES = ("cuda",)
# A smaller head is not worth a compilation.
_FEWEST_COLUMNS = 4096
# Inductor shapes its kernels for the first size that it sees.
_CHECKED_ROWS = 300
_CHUNK_BYTES = 1 << 29


def rows_a_chunk(hidden: Tensor, vocabulary: int) -> int:
    """Each chunk reads and writes the head's whole gradient, which on a GPU costs as much as 500 rows."""
    fitting = _CHUNK_BYTES // (vocabulary * hidden.element_size()) if hidden.is_cuda else 0
    return max(fitting // 512, 1) * 512


def fused_or(plain: Step, logits: Tensor, settings: "_Settings") -> Step:
    """The fused step where it serves these logits and agrees with `plain`, else `plain`."""
    rows, columns = logits.shape
    # Sizes 0 and 1 would each be compiled apart.
    if logits.device.type not in _DEVICES or rows < 2 or columns < _FEWEST_COLUMNS:
        return plain
    alone = settings._replace(group="", ranks=1, first=0, chunk_rows=0)
    return _fused if _agrees(plain, logits.device, logits.dtype, columns, alone) else plain


def over_ranks(sums: Tensor, settings: "_Settings") -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's peak, sum of exp(score - peak), target's score and sum of scores, from shards' [4, rows]."""
    ops = torch.ops._c10d_functional
    everyones = ops.wait_tensor(ops.all_gather_into_tensor(sums[None], settings.ranks, settings.group))
    peaks, totals, picked_scores, score_sums = everyones.unbind(1)
    peak = peaks.amax(0)
    return peak, (totals * (peaks - peak).exp()).sum(0), picked_scores.sum(0), score_sums.sum(0)


def _fused(
    logits: Tensor, targets: Tensor, weights: Tensor | None, settings: "_Settings"
) -> tuple[Tensor, Tensor]:
    smoothing, size, shape = settings.label_smoothing, settings.size, (settings.scale, settings.softcap)
    places = targets
    if settings.group:
        owned, places = own_columns(targets, settings.first, logits.shape[1])
    peak, total, score_sum = _for_any_rows(_row_sums, logits, *shape)
    picked = _scores(logits.gather(1, places[:, None])[:, 0], *shape)
    if settings.group:
        mine = torch.stack([peak, total, picked * owned, score_sum])
        (peak, total, picked, score_sum), places = over_ranks(mine, settings), places.where(owned, -1)
    lse, losses = peak + total.log(), total.log() + (peak - picked)
    if weights is not None:
        weights = weights * settings.scale
        spread = (1 + 2 * settings.z_loss * lse) * weights / total
        factors = (spread, (1 - smoothing) * weights, smoothing / size * weights)
        _for_any_rows(_write_gradient, logits, places.clone(), peak, *factors, *shape)
    return (1 - smoothing) * losses + smoothing * (lse - score_sum / size) if smoothing else losses, lse


def _scores(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = logits.float() * scale
    return scores if softcap is None else (scores / softcap).tanh() * softcap


def _row_sums(logits: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, Tensor, Tensor]:
    scores = _scores(logits, scale, softcap)
    peak = scores.amax(-1, keepdim=True)
    return peak[:, 0], (scores - peak).exp().sum(-1), scores.sum(-1)


def _write_gradient(
    logits: Tensor,
    places: Tensor,
    peak: Tensor,
    spread: Tensor,
    at_target: Tensor,
    everywhere: Tensor,
    scale: float,
    softcap: float | None,
) -> None:
    scores = _scores(logits, scale, softcap)
    # A comparison fuses, where a scatter would write the fp32 gradient out.
    is_target = torch.arange(logits.shape[1], device=logits.device) == places[:, None]
    gradient = (scores - peak[:, None]).exp() * spread[:, None] - is_target * at_target[:, None]
    gradient = gradient - everywhere[:, None]
    logits.copy_(gradient if softcap is None else gradient * (1 - (scores / softcap).square()))


def _for_any_rows(function: Callable[..., Any], *arguments: Any) -> Any:
    # Detached, a view no longer brings its base's shape into the guards.
    given = [argument.detach() if isinstance(argument, Tensor) else argument for argument in arguments]
    compiled = _compiled(function)
    for tensor in given:
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    with torch.no_grad():
        return compiled(*given)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


@functools.cache
def _agrees(
    plain: Step, device: torch.device, dtype: torch.dtype, columns: int, settings: "_Settings"
) -> bool:
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.randn(_CHECKED_ROWS, columns, generator=generator, device=device, dtype=dtype).mul_(3)
    targets = torch.randint(columns, (_CHECKED_ROWS,), generator=generator, device=device)
    weights, gradient = torch.rand(_CHECKED_ROWS, generator=generator, device=device), logits.clone()
    expected = (*plain(gradient, targets, weights, settings), gradient)
    try:
        found = (*_fused(logits, targets, weights, settings), logits)
        tolerances = (1e-5, 1e-5, max(torch.finfo(dtype).eps, 1e-5))
        if all((a - b).norm() <= t * b.norm() for a, b, t in zip(found, expected, tolerances, strict=True)):
            return True
        problem = "it gives other results than the plain one"
    except Exception as error:  # a missing compiler, or any fault of one
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
    warnings.warn(f"the fused head is off on {device}, which is slower: {problem}", stacklevel=1)
    return False
