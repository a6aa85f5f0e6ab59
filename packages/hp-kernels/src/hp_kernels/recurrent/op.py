"""The chunked forms as one custom operator, which saves only its inputs and recomputes in the backward.

Heads are independent, so it works through them in groups, which bounds its temporary memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_kernels._compat import with_autograd
from hp_kernels.recurrent import chunked
from hp_kernels.recurrent.segments import segments_of

# A group's largest tensor has about so many elements. On a CPU, small groups stay in the cache.
_ELEMENTS_ON_CPU, _ELEMENTS_ELSEWHERE = 1 << 20, 1 << 26


class _Form(NamedTuple):
    function: Callable[..., Tensor]  # Its first input has the shape of its output.
    elements: Callable[[Sequence[Tensor]], int]  # of its largest tensor, for one token and one head
    copies: int  # Its backward holds about so many times that tensor.


def _of_attention(inputs: Sequence[Tensor]) -> int:
    value, _, key, decay = inputs[:4]
    return max(value.shape[2], key.shape[2], chunked.chunk_size(decay) * decay.shape[2])


_FORMS = {
    "convolution": _Form(partial(chunked.convolution, silu=False), lambda _: 1, 8),
    "convolution and SiLU": _Form(partial(chunked.convolution, silu=True), lambda _: 1, 8),
    "linear attention": _Form(chunked.linear_attention, _of_attention, 24),
    "delta rule": _Form(partial(chunked.delta_rule, unit=False), _of_attention, 32),
    "delta rule on unit vectors": _Form(partial(chunked.delta_rule, unit=True), _of_attention, 36),
    "selective scan": _Form(chunked.selective_scan, lambda inputs: inputs[2].shape[2], 12),
}


@torch.library.custom_op("hp::recurrence", mutates_args=())
def recurrence(form: str, inputs: Sequence[Tensor], ranges: Tensor) -> Tensor:
    """Run one of the chunked forms. Each input has the first one's heads, or a divisor of them."""
    segments, out = segments_of(ranges, len(inputs[0])), inputs[0].new_empty(inputs[0].shape)
    for heads in _groups(form, inputs, on_cpu=out.is_cpu):
        own = (x[:, part].float() for x, part in zip(inputs, heads, strict=True))
        out[:, heads[0]] = _FORMS[form].function(segments, *own)
    return out


@torch.library.custom_op("hp::recurrence_backward", mutates_args=())
def _backward(form: str, inputs: Sequence[Tensor], ranges: Tensor, grad_output: Tensor) -> list[Tensor]:
    function = partial(_FORMS[form].function, segments_of(ranges, len(inputs[0])))
    # A head that serves several groups gets a sum, which is taken in fp32.
    shared = [x.shape[1] < grad_output.shape[1] for x in inputs]
    totals = [
        x.new_zeros(x.shape, dtype=torch.float32) if summed else x.new_empty(x.shape)
        for x, summed in zip(inputs, shared, strict=True)
    ]
    for heads in _groups(form, inputs, on_cpu=grad_output.is_cpu):
        with with_autograd():
            own = [
                x.detach()[:, part].float().requires_grad_() for x, part in zip(inputs, heads, strict=True)
            ]
            gradients = torch.autograd.grad(function(*own), own, grad_output[:, heads[0]].float())
        for total, part, gradient, summed in zip(totals, heads, gradients, shared, strict=True):
            (Tensor.add_ if summed else Tensor.copy_)(total[:, part], gradient)
    return [total.to(x.dtype) for total, x in zip(totals, inputs, strict=True)]


def recurrence_workspace(arguments: Mapping[str, Any], *, backward: bool, on_cpu: bool) -> list[int]:
    """Return about the bytes that `hp::recurrence` or its backward holds while it runs."""
    form, inputs = _FORMS[arguments["form"]], arguments["inputs"]
    heads = next(_groups(arguments["form"], inputs, on_cpu=on_cpu))[0].stop
    return [4 * heads * len(inputs[0]) * form.elements(inputs)] * (form.copies // (1 if backward else 2))


def _groups(form: str, inputs: Sequence[Tensor], *, on_cpu: bool) -> Iterator[list[slice]]:
    """Yield, for each group, the heads of each input."""
    tokens, heads = inputs[0].shape[:2]
    most = (_ELEMENTS_ON_CPU if on_cpu else _ELEMENTS_ELSEWHERE) // (tokens * _FORMS[form].elements(inputs))
    ratios = [heads // x.shape[1] for x in inputs]
    size = next(
        size
        for size in range(max(min(most, heads), 1), 0, -1)
        if all(size % ratio == 0 or ratio % size == 0 or ratio == heads for ratio in ratios)
    )
    for first in range(0, heads, size):
        yield [slice(first // ratio, (min(first + size, heads) - 1) // ratio + 1) for ratio in ratios]


@recurrence.register_fake
def _fake(form: str, inputs: Sequence[Tensor], ranges: Tensor) -> Tensor:
    return inputs[0].new_empty(inputs[0].shape)


@_backward.register_fake
def _fake_backward(form: str, inputs: Sequence[Tensor], *_: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.form, tensors, ranges = inputs
    ctx.save_for_backward(ranges, *tensors)


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[None, list[Tensor], None]:
    ranges, *inputs = ctx.saved_tensors
    return None, _backward(ctx.form, inputs, ranges, grad_output), None


recurrence.register_autograd(_differentiate, setup_context=_save)
