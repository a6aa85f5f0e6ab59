"""One token through a convolution or the gated delta rule on a CPU, by states.cpp.

Each takes a family's own function, and then that function's arguments. The kernel takes a call of one token a
row, once it has given the same as that function. It updates the state in place.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hp_kernels.self_check import SelfCheck, random_tensors, require_built, require_close
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
_WIDEST = 512

Function = Callable[..., Any]


def convolution_step(own: Function, *args: Any, **kwargs: Any) -> Any:
    """Return `own(x, state, weight, bias, activation)`, as transformers' `causal_conv1d_update` has them."""
    out = _convolve(*args, **kwargs) if CHECK.passes(_try_convolution, own) else None
    return own(*args, **kwargs) if out is None else out


def delta_rule_step(own: Function, *args: Any, **kwargs: Any) -> Any:
    """Return `own(query, key, value, ...)`, as transformers' `torch_recurrent_gated_delta_rule` has them."""
    results = _delta_rule(*args, **kwargs) if CHECK.passes(_try_delta_rule, own) else None
    return results or own(*args, **kwargs)


def _convolve(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Any = None,
    *more: Any,
    **rest: Any,
) -> Tensor | None:
    given = [x, state, weight] if bias is None else [x, state, weight, bias]
    fits = x.shape == (*state.shape[:2], 1) and weight.shape == state.shape[1:] and state.is_contiguous()
    if more or rest or not (fits and _are_plain(*given) and activation in (None, "silu", "swish")):
        return None
    out = x.new_empty(x.shape)
    inputs = x.contiguous(), state, weight.contiguous(), None if bias is None else bias.contiguous()
    KERNELS("convolution", *inputs, out, *state.shape, bool(activation), *_settings(x))
    return out


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor] | None:
    (rows, _tokens, heads, value_width), state = value.shape, initial_state
    if state is None or not (output_final_state and _are_plain(query, key, value) and _are_plain(state)):
        return None
    fits = (
        query.shape == key.shape == (rows, 1, *key.shape[2:])
        and g.shape == beta.shape == value.shape[:3] == (rows, 1, heads)
        and (state.shape, state.dtype) == ((rows, heads, key.shape[3], value_width), torch.float32)
        and state.is_contiguous()
        and heads % key.shape[2] == 0
        and max(state.shape[2:]) <= _WIDEST
    )
    if not fits:
        return None
    inputs = (one.contiguous() for one in (query, key, value, g.float(), beta.float()))
    sizes = rows, *key.shape[2:], heads, value_width, use_qk_l2norm_in_kernel, *_settings(value)
    KERNELS("delta_rule", *inputs, state, out := value.new_empty(value.shape), sizes)
    return out, state


def _are_plain(first: Tensor, *others: Tensor) -> bool:
    """Return whether the C++ code may run. It trusts every address, and a subclass may have no memory."""
    return (
        not torch.is_grad_enabled()
        and first.dtype in (torch.float32, torch.bfloat16)
        and all(
            type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype == first.dtype
            for t in (first, *others)
        )
    )


def _settings(like: Tensor) -> tuple[int, int]:
    return like.dtype == torch.bfloat16, torch.get_num_threads()


def _try_convolution(own: Function) -> None:
    x, state, *weights = random_tensors(
        [(2, 19, 1), (2, 19, 3), (19, 3), (19,)], torch.device("cpu"), torch.float32
    )
    for activation in (None, "silu"):
        found = _convolve(x, ours := state.clone(), weights[0], weights[1], activation)
        assert found is not None
        require_close("it", [found, ours], [own(x, state, *weights, activation), state], 1e-5)


def _try_delta_rule(own: Function) -> None:
    shapes = [(2, 1, 3, 7), (2, 1, 3, 7), (2, 1, 3, 18), (2, 1, 3), (2, 1, 3), (2, 3, 7, 18)]
    query, key, value, g, beta, state = random_tensors(shapes, torch.device("cpu"), torch.float32)
    for normalizes in (False, True):
        options: dict[str, Any] = {"output_final_state": True, "use_qk_l2norm_in_kernel": normalizes}
        expected = own(query, key, value, g=g, beta=beta, initial_state=state.clone(), **options)
        require_close("it", _delta_rule(query, key, value, g, beta, state, **options) or (), expected, 1e-5)


@torch.no_grad()
def _trial(compare: Callable[[Function], None], own: Function) -> None:
    require_built(KERNELS)
    compare(own)


CHECK = SelfCheck(None, _trial)  # A family whose function is another is no fault.
