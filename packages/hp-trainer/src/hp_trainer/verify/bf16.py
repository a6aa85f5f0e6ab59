"""The verdict on a step in bf16, which may be as far from fp32 as plain transformers in bf16 is."""

import gc
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import torch
from torch import Tensor

from hp_models.plain_step import PlainStep, Routes
from hp_trainer.trainer.parity.compare import Comparison, error_scales, norm_of, worst_of

# Two sound implementations round at other places, so one's error is only a sample of the other's.
_MARGIN = 2
# Where a router cannot be made to follow, one token's other expert can outweigh all rounding.
_MARGIN_WITH_OWN_ROUTES = 8
_SPARE_ROUTINGS = 10
_BF16_SPACING = torch.finfo(torch.bfloat16).eps


def compare_in_bf16(
    plain_in: Callable[[torch.dtype], PlainStep],
    take_step: Callable[[PlainStep], float],
    loss: float,
    routes: Routes,
    names: Sequence[str],
    gradient: Callable[[str], Tensor],
) -> Comparison:
    """Run the reference in fp32 and then in bf16, and compare. `take_step` returns its loss.

    Rounding decides many routings in bf16. Both references therefore use the layout's experts, which leaves
    only arithmetic in the gradients' errors, and the routings are judged by themselves.
    """
    exact = plain_in(torch.float32)
    reference_loss = take_step(exact)
    expected, exact_routes = exact.gradients, exact.own_routes
    scales = error_scales(expected)
    errors = {name: norm_of(gradient(name) - expected[name]) / scales[name] for name in names}
    del exact
    gc.collect()

    plain = plain_in(torch.bfloat16)
    # Added to the negated fp32 gradients, those in bf16 leave their errors, and need no memory of their own.
    plain.gradients = {name: tensor.neg_() for name, tensor in expected.items()}
    plain_loss = take_step(plain)
    plain_errors = {name: norm_of(plain.gradients[name]) / scales[name] for name in names}

    moe_modules = {name.partition(".experts.")[0] for name in plain.parameters if ".experts." in name}
    margin = _MARGIN if moe_modules <= plain.followed else _MARGIN_WITH_OWN_ROUTES
    limits = _limits(plain_errors, {name: expected[name].numel() for name in names}, margin)
    worst = worst_of({name: errors[name] / limits[name] for name in names})
    differing = _count_differences(exact_routes, routes)
    allowed = _MARGIN * _count_differences(exact_routes, plain.own_routes) + _SPARE_ROUTINGS
    return Comparison(
        loss,
        reference_loss,
        len(names),
        errors[worst],
        worst,
        near_ties=min(differing, allowed),
        misrouted=max(differing - allowed, 0),
        precision="bf16",
        error_limit=limits[worst],
        loss_limit=_MARGIN * abs(plain_loss - reference_loss) + _BF16_SPACING * max(abs(reference_loss), 1),
        plain_bf16_error=plain_errors[worst],
    )


def _limits(plain_errors: Mapping[str, float], sizes: Mapping[str, int], margin: float) -> dict[str, float]:
    """Return the error that each parameter may have.

    Plain bf16 may be lucky in one parameter, the more so the fewer elements it has. So its error counts as
    at least the usual one of that parameter in the other layers, and of all parameters.
    """
    kinds = {name: re.sub(r"\.\d+\.", ".", name) for name in plain_errors}
    by_kind = defaultdict[str, list[float]](list)
    for name, error in plain_errors.items():
        by_kind[kinds[name]].append(error)
    # Rounding the gradient itself to bf16 is off by up to half its spacing.
    least = max(median(plain_errors.values()), _BF16_SPACING / 2)
    return {
        name: margin * (1 + 4 * sizes[name] ** -0.5) * max(error, median(by_kind[kinds[name]]), least)
        for name, error in plain_errors.items()
    }


def _count_differences(exact: Routes, other: Routes) -> int:
    """Count the routings that differ. Documents with a common prefix round alike in it, so it counts once."""
    found = set[tuple[str, int]]()
    for ids, name in exact.keys() & other.keys():
        differs = (exact[ids, name].sort().values != other[ids, name].sort().values).any(-1)
        token_bytes = len(ids) // len(differs)
        found |= {(name, hash(ids[: (at + 1) * token_bytes])) for at in differs.nonzero()[:, 0].tolist()}
    return len(found)
