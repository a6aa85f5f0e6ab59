"""Cross-entropy's two passes over the logits by softmax.cpp, with no fp32 copy of them."""

from pathlib import Path

import torch
from torch import Tensor

from hp_kernels.self_check import CPU_KERNELS_OFF, SelfCheck, random_tensors, require_built, require_close
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
RowTriple = tuple[Tensor, Tensor, Tensor]  # each [rows]


def is_supported(logits: Tensor, softcap: float | None) -> bool:
    """Return whether the kernel takes these logits. It trusts their address, so no subclass will do."""
    return (
        softcap is None
        and type(logits) is Tensor
        and logits.is_cpu
        and logits.dtype in (torch.float32, torch.bfloat16)
        and logits.is_contiguous()
        and CHECK.passes()
    )


def statistics(logits: Tensor, scale: float) -> RowTriple:
    """Return each row's largest score, its sum of exp(score - largest), and its sum of scores."""
    found = logits.new_empty(3, len(logits), dtype=torch.float32)
    _call("softmax_statistics", logits, scale, found)
    return found[0], found[1], found[2]


def write_gradient(
    logits: Tensor, targets: Tensor, largest: Tensor, factors: RowTriple, scale: float
) -> None:
    """Overwrite `logits` with a * exp(score - largest) - b * one_hot(targets) - c, for `factors` a, b, c."""
    given = torch.stack([largest, *factors], 1).float()
    if not given.shape[:1] == targets.shape == logits.shape[:1]:
        raise ValueError(f"each of the {len(logits)} rows needs one target and one of each factor")
    _call("softmax_gradient", logits, scale, targets.long().contiguous(), given)


def _call(name: str, logits: Tensor, scale: float, *others: Tensor) -> None:
    is_bf16 = logits.dtype == torch.bfloat16
    KERNELS(name, logits, *others, *logits.shape, float(scale), is_bf16, torch.get_num_threads())


def _trial() -> None:
    require_built(KERNELS)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 5e-3)):
        (logits,) = random_tensors([(3, 1101)], torch.device("cpu"), dtype)
        scores, targets = 3 * logits.float(), torch.tensor([0, 500, 1100], device="cpu")
        largest, total, score_sum = statistics(logits, 3)
        found = (largest + total.log(), score_sum)
        require_close("the softmax", found, (scores.logsumexp(-1), scores.sum(-1)), 1e-5)
        ones = torch.ones_like(total)
        write_gradient(logits, targets, largest, (1 / total, ones, 0.01 * ones), 3)
        expected = scores.softmax(-1).scatter_add(1, targets[:, None], -ones[:, None]) - 0.01
        require_close("the softmax's gradient", [logits], [expected], tolerance)


CHECK = SelfCheck(CPU_KERNELS_OFF, _trial)
