"""The memory that attention holds while it runs, which a run on fake tensors does not see."""

from collections.abc import Mapping
from typing import Any

import torch


def attention_workspace(arguments: Mapping[str, Any], *, backward: bool, on_cpu: bool) -> list[int]:
    """Return the size in bytes of each temporary buffer in one call of the attention operator.

    `arguments` maps the argument names of `hp::attention`, or with `backward` of `hp::attention_backward`,
    to their values. The tensors may be fake, so `on_cpu` says which kind of device is meant.
    """
    tensors = [arguments[name] for name in ("query", "key", "value", "query")]
    sizes = [tensor.numel() * (4 if on_cpu else tensor.element_size()) for tensor in tensors]
    # Each of a CPU's threads has its own sum for the gradients of one key-value head.
    copies = torch.get_num_threads() if on_cpu and backward else 0
    return [*sizes, copies * (sizes[1] + sizes[2]) // arguments["key"].shape[1]]
