"""Runs a vision tower's own code on an accelerator, with the tensors that describe shapes on the host.

A tower reads its images' sizes again and again, and each read from the device is a wait. So the sizes stay on
the host, as does all that follows from them alone. Each is uploaded when it meets a tensor of the device.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, PreTrainedConfig

from hp_kernels import attend
from hp_mesh import to_device, traits_of
from hp_models._compat import attention_implementation, is_operator, set_attention_implementation

# A tower hands over all its windows in one call only to an attention with "flash" in its name.
_WINDOWS = "hp_flash_windows"
_SHAPE_TYPES = (torch.bool, torch.int32, torch.int64)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
# These take tensors of two devices as they are. FSDP's hooks call some of them inside a tower.
_ACROSS_DEVICES = ("copy_", "_foreach_copy_", "to", "type_as", "__set__")


def describes_shapes(tensor: Tensor) -> bool:
    """Return whether a processor's tensor holds sizes, positions or a mask, and no pixels."""
    return tensor.dtype in _SHAPE_TYPES


def attends_in_windows(tower: nn.Module) -> bool:
    """Return whether the tower packs its windows or frames into one row, as Qwen's do."""
    return any("cu_seqlens" in inspect.signature(type(part).forward).parameters for part in tower.modules())


@contextmanager
def shapes_on_host(device: torch.device, windowed: PreTrainedConfig | None) -> Iterator[None]:
    """Let a tower on `device` take host tensors. `windowed` is its config, if it `attends_in_windows`."""
    with ExitStack() as stack:
        if not traits_of(device).is_host:
            stack.enter_context(_UploadOnUse(device))
        if traits_of(device).cuda_libraries and windowed and attention_implementation(windowed) == "sdpa":
            stack.callback(set_attention_implementation, windowed, "sdpa")
            set_attention_implementation(windowed, _WINDOWS)
        yield


def without_tile_search(tower: nn.Module, given: dict[str, Tensor], hooks: ExitStack) -> dict[str, Tensor]:
    """Return Idefics3's arguments with a stand-in for the pixels, and hook the real ones into its tower.

    It would search them for blank tiles, which only pad a batch, and one medium alone has none.
    """
    pixels = given["pixel_values"]
    if pixels.is_cpu or "pixel_attention_mask" not in given:  # Without a mask, it takes the pixels' size.
        return given

    def swap(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"pixel_values": pixels.flatten(0, 1).to(kwargs["pixel_values"].dtype)}

    hooks.enter_context(tower.register_forward_pre_hook(swap, with_kwargs=True, prepend=True))
    return given | {"pixel_values": torch.ones(*pixels.shape[:2], 1, 1, 1)}


class _UploadOnUse(TorchFunctionMode):
    """Queues the upload of a host tensor where torch would refuse it, or would wait for its copy."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.to, torch.as_tensor) and args and _on_host(args[0]):
            return self._moved(func, args, kwargs)
        tensors = list(_tensors((*args, *kwargs.values())))
        mixed = any(map(_on_host, tensors)) and not all(tensor.is_cpu for tensor in tensors)
        if not mixed or is_operator(func) or func.__name__ in _ACROSS_DEVICES:
            return func(*args, **kwargs)
        if func in _INDEXING:
            args = args[0], _without_masks(args[1]), *args[2:]
        # A change to an uploaded copy would be lost, so torch is left to refuse it.
        kept = int(func is Tensor.__setitem__ or (func.__name__[-1] == "_" and func.__name__[-2] != "_"))
        keywords = {key: value if key == "out" else self._uploaded(value) for key, value in kwargs.items()}
        return func(*args[:kept], *self._uploaded(args[kept:]), **keywords)

    def _moved(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Put off the upload of a shape, which may yet be read, and queue that of anything else."""
        target = func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs)
        if target.is_cpu or kwargs.get("non_blocking"):
            return func(*args, **kwargs)
        moved = args[0].to(target.dtype)
        return moved if moved.dtype in _SHAPE_TYPES else to_device(moved, self._device)

    def _uploaded(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._uploaded, value))
        return to_device(value.contiguous(), self._device) if _on_host(value) else value


def _on_host(value: object) -> bool:
    """A host tensor of no dimensions is a number to torch, and needs no upload."""
    return isinstance(value, Tensor) and value.is_cpu and value.ndim > 0


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors(value)


def _without_masks(index: Any) -> tuple[Any, ...]:
    """Turn the host's masks into positions, since the device would have to tell how many are set."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        parts += part.nonzero(as_tuple=True) if _on_host(part) and part.dtype == torch.bool else [part]
    return tuple(parts)


def _attend_in_windows(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seq_lens_q: Tensor,
    scaling: float,
    dropout: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend from [1, heads, patches, width] to [1, patches, heads, width], both ways inside each window."""
    windows = cu_seq_lens_q.long().unfold(0, 2, 1)
    ranges = torch.cat([windows, windows, windows.new_zeros(len(windows), 3)], 1)
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(q, k, v, ranges, scale=scaling, dropout=dropout).unsqueeze(0), None


AttentionInterface.register(_WINDOWS, _attend_in_windows)
