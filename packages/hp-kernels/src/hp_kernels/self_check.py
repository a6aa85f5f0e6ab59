"""The one way in which a kernel is compared with plain torch, and turned off if it fails."""

import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hp_base import first_line, ran_out_of_memory
from hp_kernels._compat import compiler_is_disabled, disable_dispatch_modes
from hp_mesh import Axis, Kernels, MeshContext

# The C++ kernels share this headline, so that Python shows one warning where there is no compiler.
CPU_KERNELS_OFF = "CPU kernels are off, which is slower"


class UnsupportedMachine(Exception):
    """A trial raises this where its kernel is not meant to run. That is no fault, so nothing is warned."""


class _Mismatch(Exception):
    """A kernel ran, and gave other results than the reference."""


class _Failure(NamedTuple):
    kind: Literal["out of memory", "broken", "unsupported"]
    cause: str


class SelfCheck:
    """A kernel's trial, and the verdicts that it has given.

    `trial(*case)` runs the kernel, and raises if it is wrong, as `require_close` does. A case is whatever
    the kernel's behaviour depends on, such as a device, a type and a size. A failure gives the warning
    "`headline`: cause", in which `{0}`, `{1}` and so on stand for the case's values. Without a headline
    there is no warning. Running out of memory says nothing about a kernel, so that error is raised, and
    no verdict is kept.
    """

    def __init__(self, headline: str | None, trial: Callable[..., object]) -> None:
        self._headline, self._trial = headline, trial
        self._failures: dict[tuple[Hashable, ...], _Failure | None] = {}
        self._verdicts: dict[tuple[Hashable, ...], bool] = {}
        self._off_everywhere = False

    def passes(self, *case: Hashable) -> bool:
        """Return whether the kernel may be used. It never communicates, so an operator may call it.

        A case that `decide` has not seen is tried here, on this rank alone.
        """
        try:
            return self._verdicts[case]
        except KeyError:
            pass
        return not self._off_everywhere and self._decide(case, None)

    def decide(self, *case: Hashable, ranks: MeshContext | Sequence[Axis] | None = None) -> bool:
        """Try a case, and return whether it passed on all of `ranks`, which must all call this.

        `ranks` is a whole mesh, or the axes that span a part of it. If it failed on any rank, each
        warns once, and `passes` is false on each for other cases too, until `decide` accepts another one.
        """
        passed = self._decide(case, ranks)
        self._off_everywhere = not passed
        if not passed:
            self._verdicts = {case: False}
        return passed

    def _decide(self, case: tuple[Hashable, ...], ranks: MeshContext | Sequence[Axis] | None) -> bool:
        if case not in self._failures:
            try:
                self._failures[case] = self._try(case)
            except Exception as error:
                # The others are waiting for this rank's result.
                _gather(_Failure("out of memory", _first_line(error)), ranks)
                raise
        failures = _gather(self._failures[case], ranks)
        causes = {failure.kind: failure.cause for failure in reversed(failures)}
        if "out of memory" in causes:
            raise torch.OutOfMemoryError(
                f"a kernel's self-check ran out of memory: {causes['out of memory']}"
            )
        # Another rank's failure becomes this one's, so that a later decision among fewer ranks agrees.
        self._failures[case] = self._failures[case] or next(iter(failures), None)
        already_off = self._verdicts.get(case) is False
        self._verdicts[case] = not failures
        if "broken" in causes and self._headline and not already_off:
            warnings.warn(f"{self._headline.format(*case)}: {causes['broken']}", stacklevel=1)
        return not failures

    def _try(self, case: tuple[Hashable, ...]) -> _Failure | None:
        try:
            # A trial needs real values, also while a memory estimate makes tensors fake.
            with disable_dispatch_modes():
                self._trial(*case)
        except UnsupportedMachine as error:
            return _Failure("unsupported", str(error))
        except Exception as error:  # a missing compiler or driver can fail in any way
            if _is_out_of_memory(error):
                raise
            return _Failure("broken", _first_line(error))
        return None


def require_close(
    name: str, found: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float, *, floor: float = 0.0
) -> None:
    """Fail a trial unless each error's L2 norm is within `tolerance` times the expected tensor's.

    An expected norm below `floor` counts as `floor`.
    """
    for ours, theirs in zip(found, expected, strict=True):
        allowed = tolerance * theirs.float().norm().clamp_min(floor)
        # A NaN fails this comparison too.
        if ours.shape != theirs.shape or not (ours.float() - theirs.float()).norm() <= allowed:
            raise _Mismatch(f"{name} gives other results than the reference")


def require_built(kernels: Kernels) -> None:
    """Fail a trial unless its C++ file is built. Only on Linux can it be, so only there is that a fault."""
    if kernels.fault:
        raise (RuntimeError if sys.platform == "linux" else UnsupportedMachine)(kernels.fault)


def require_compiler() -> None:
    """Fail a trial, with no warning, if the user has turned torch's compiler off."""
    if compiler_is_disabled():
        raise UnsupportedMachine("TORCH_COMPILE_DISABLE is set")


def random_tensors(shapes: Iterable[Sequence[int]], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Return a trial's inputs, which are the same on every device and leave torch's random state alone."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes]


def _gather(mine: _Failure | None, ranks: MeshContext | Sequence[Axis] | None) -> list[_Failure]:
    """Return the failures of all ranks. Each cause names its rank, unless every rank has the same."""
    axes = [Axis(ranks.size, ranks.rank)] if isinstance(ranks, MeshContext) else ranks or ()
    axes = [axis for axis in axes if axis.size > 1]
    # A memory estimate runs one rank of a fake process group, whose collectives move nothing.
    if not axes or dist.get_backend() == "fake":
        return [mine] if mine else []
    by_rank = {dist.get_rank(): mine}
    for axis in axes:
        parts: list[Any] = [None] * axis.size
        dist.all_gather_object(parts, by_rank, axis.group)
        by_rank = {rank: failure for part in parts for rank, failure in part.items()}
    alike = len(set(by_rank.values())) == 1
    return [
        failure if alike else failure._replace(cause=f"on rank {rank}, {failure.cause}")
        for rank, failure in sorted(by_rank.items())
        if failure
    ]


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether the error or a cause of it is a lack of memory, since the compiler wraps its errors."""
    while error is not None:
        if ran_out_of_memory(error) or "ALLOC_FAILED" in str(error):  # as CUDA's libraries say it
            return True
        error = error.__cause__
    return False


def _first_line(error: Exception) -> str:
    # The compiler's own first line names only its backend.
    while isinstance(inner := getattr(error, "inner_exception", None), Exception):
        error = inner
    return first_line(error, named=type(error) not in (_Mismatch, RuntimeError))
