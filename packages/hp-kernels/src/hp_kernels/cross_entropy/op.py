"""Cross-entropy's two passes over the logits, with no fp32 copy of them.

A CPU has them in C++. For CUDA, Inductor writes them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hp_kernels._compat import mark_rows_dynamic
from hp_kernels.cross_entropy import softmax
from hp_kernels.cross_entropy.softmax import RowTriple
from hp_kernels.self_check import SelfCheck, require_close, require_compiler
from hp_mesh import MeshContext, traits_of

# A smaller vocabulary is not worth a compilation.
_MIN_COLUMNS = 4096
# Inductor shapes its kernels for the first size that it sees.
_TRIAL_ROWS = 300


class FusedCrossEntropy:
    """The kernel for `hp_losses.use_head_kernel`, whose `HeadKernel` describes these methods.

    All instances share their compilations and their self-check.
    """

    def check(
        self,
        device: torch.device,
        dtype: torch.dtype,
        columns: int,
        scale: float = 1.0,
        softcap: float | None = None,
        *,
        mesh: MeshContext | None = None,
    ) -> None:
        """Turn the kernel off on every rank of `mesh` if it fails on one. Every rank calls it.

        `columns` is the size of this rank's part of the vocabulary.
        """
        if traits_of(device).compiles:
            _CHECK.decide(device, dtype, columns, scale, softcap, ranks=mesh)
        elif traits_of(device).is_host:
            softmax.CHECK.decide(ranks=mesh)

    def is_supported(self, logits: Tensor, scale: float, softcap: float | None) -> bool:
        """Return whether the kernel is for these logits [rows, columns], and has passed its self-check."""
        if not traits_of(logits.device).compiles:
            return softmax.is_supported(logits, softcap)
        rows, columns = logits.shape
        # Sizes 0 and 1 would each be compiled apart.
        if rows < 2 or columns < _MIN_COLUMNS:
            return False
        return _CHECK.passes(logits.device, logits.dtype, columns, scale, softcap)

    def statistics(self, logits: Tensor, scale: float, softcap: float | None) -> RowTriple:
        """Return each row's largest score, its sum of exp(score - largest), and its sum of scores."""
        if not traits_of(logits.device).compiles:
            return softmax.statistics(logits, scale)
        found: RowTriple = _run_compiled(_statistics, logits, scale, softcap)
        return found

    def write_gradient(
        self,
        logits: Tensor,
        targets: Tensor,
        largest: Tensor,
        factors: RowTriple,
        scale: float,
        softcap: float | None,
    ) -> None:
        """Overwrite `logits` with their gradient."""
        if not traits_of(logits.device).compiles:
            softmax.write_gradient(logits, targets, largest, factors, scale)
        else:
            _run_compiled(_write_gradient, logits, targets.clone(), largest, *factors, scale, softcap)


def _scores(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = logits.float() * scale
    return scores if softcap is None else (scores / softcap).tanh() * softcap


def _statistics(logits: Tensor, scale: float, softcap: float | None) -> RowTriple:
    scores = _scores(logits, scale, softcap)
    largest = scores.amax(-1, keepdim=True)
    return largest[:, 0], (scores - largest).exp().sum(-1), scores.sum(-1)


def _write_gradient(
    logits: Tensor,
    targets: Tensor,
    largest: Tensor,
    of_softmax: Tensor,
    at_target: Tensor,
    everywhere: Tensor,
    scale: float,
    softcap: float | None,
) -> None:
    scores = _scores(logits, scale, softcap)
    # A comparison fuses, where a scatter would write the fp32 gradient out.
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = (scores - largest[:, None]).exp() * of_softmax[:, None] - is_target * at_target[:, None]
    gradient = gradient - everywhere[:, None]
    logits.copy_(gradient if softcap is None else gradient * (1 - (scores / softcap).square()))


def _run_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    # Detached, a view no longer brings its base's shape into the guards.
    given = [argument.detach() if isinstance(argument, Tensor) else argument for argument in arguments]
    compiled = _compiled(function)
    for tensor in given:
        if isinstance(tensor, Tensor):
            mark_rows_dynamic(tensor)
    with torch.no_grad():
        return compiled(*given)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def _trial(
    device: torch.device, dtype: torch.dtype, columns: int, scale: float, softcap: float | None
) -> None:
    # Uneven shards may lie on both sides of the limit, and their ranks must all take part in the decision.
    if columns < _MIN_COLUMNS:
        return
    require_compiler()
    kernel, generator = FusedCrossEntropy(), torch.Generator(device).manual_seed(0)
    # The head pads its rows in this way, and the compiler makes code for each stride.
    padded = (_TRIAL_ROWS, columns + -columns % 8)
    logits = torch.randn(padded, generator=generator, device=device, dtype=dtype).mul_(3)[:, :columns]
    targets = torch.randint(columns, (_TRIAL_ROWS,), generator=generator, device=device)
    weights = torch.rand(_TRIAL_ROWS, generator=generator, device=device)
    largest, total, _ = found = kernel.statistics(logits, scale, softcap)
    require_close("its softmax", found, _statistics(logits, scale, softcap), 1e-4)
    factors, expected = (weights / total, 0.9 * weights, 0.1 / columns * weights), logits.clone()
    _write_gradient(expected, targets, largest, *factors, scale, softcap)
    kernel.write_gradient(logits, targets, largest, factors, scale, softcap)
    require_close("its gradient", [logits], [expected], max(torch.finfo(dtype).eps, 1e-5))


_CHECK = SelfCheck("the fused head is off on {0}, which is slower", _trial)
