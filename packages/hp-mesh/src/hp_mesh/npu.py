"""Ascend NPUs, through torch_npu. This has never run on one."""

import torch_npu


def count() -> int:
    """Return the number of NPUs that this process can use."""
    return int(torch_npu.npu.device_count()) if torch_npu.npu.is_available() else 0


def describe(index: int) -> tuple[str, bool, int]:
    """Return an NPU's name, whether it computes in bf16, and its memory."""
    torch_npu.npu.set_device(index)
    memory = torch_npu.npu.get_device_properties(index).total_memory
    return torch_npu.npu.get_device_name(index), torch_npu.npu.is_bf16_supported(), memory
