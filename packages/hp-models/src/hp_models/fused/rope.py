"""An attention module's own forward, with the fused RoPE in place of its family's."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from hp_kernels import SelfCheck, fused_rope, require_close
from hp_models.architecture.rebinding import global_functions, with_globals

_ROPE = "apply_rotary_pos_emb"


@cache
def with_fused_rope(forward: Any) -> Callable[..., Any] | None:
    """Return a copy of a class's `forward` that calls the fused RoPE, or None if its RoPE is another."""
    own = global_functions(forward).get(_ROPE)
    return (
        with_globals(forward, {_ROPE: partial(fused_rope, own)}) if own and _SAME_ROPE.passes(own) else None
    )


def _trial(own: Callable[..., Any]) -> None:
    """Compare with the formula, since `fused_rope` would call `own` itself while its kernel is off."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 4, 5, 40), (1, 2, 5, 40), (1, 5, 40), (1, 5, 40)]
    *both, cos, sin = (torch.randn(shape, generator=generator, device="cpu") for shape in shapes)
    expected = [x * cos + torch.cat([-x[..., 20:], x[..., :20]], -1) * sin for x in both]
    require_close("the family's RoPE", own(*both, cos, sin), expected, 1e-6)


# Another kind of RoPE is no fault, so nothing is warned.
_SAME_ROPE = SelfCheck(None, _trial)
