"""An attention module's own forward, with the fused RoPE in place of its family's.

transformers applies RoPE by a global function, so there is no module to replace or to hook. Setting that
global would change every model of the family in the process, and a torch function mode would slow every
call in the layer. So the forward is copied: the same code object, with a copy of its globals in which that
one name is bound to the kernel. No class or module of transformers changes.
"""

from collections.abc import Callable
from functools import cache, partial, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch

from hp_kernels import SelfCheck, fused_rope, require_close

_ROPE = "apply_rotary_pos_emb"


@cache
def with_fused_rope(forward: Any) -> Callable[..., Any] | None:
    """Return a copy of a class's `forward` that calls the fused RoPE, or None if its RoPE is another."""
    if not isinstance(forward, FunctionType):
        return None
    names, cells = forward.__globals__, forward.__closure__ or ()
    if inner := vars(forward).get("__wrapped__"):
        # A decorator holds the function that it wraps in its closure, so it is copied too.
        if not (fused := with_fused_rope(inner)):
            return None
        cells = tuple(CellType(fused) if cell == CellType(inner) else cell for cell in cells)
    elif _ROPE in forward.__code__.co_names and _SAME_ROPE.passes(names.get(_ROPE)):
        names = names | {_ROPE: partial(fused_rope, names[_ROPE])}
    else:
        return None
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, cells)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return update_wrapper(copy, forward)


def _trial(own: Callable[..., Any]) -> None:
    """Compare with the formula, since `fused_rope` would call `own` itself while its kernel is off."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 4, 5, 40), (1, 2, 5, 40), (1, 5, 40), (1, 5, 40)]
    *both, cos, sin = (torch.randn(shape, generator=generator, device="cpu") for shape in shapes)
    expected = [x * cos + torch.cat([-x[..., 20:], x[..., :20]], -1) * sin for x in both]
    require_close("the family's RoPE", own(*both, cos, sin), expected, 1e-6)


# Another kind of RoPE is no fault, so nothing is warned.
_SAME_ROPE = SelfCheck(None, _trial)
