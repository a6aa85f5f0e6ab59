"""Records memory over a window of steps: an accelerator's allocator history, or a CPU's peak by kind."""

import json
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from hp_profiler import _compat
from hp_profiler.config import MemoryConfig
from hp_profiler.outputs import make_way, warn_on_failure

if TYPE_CHECKING:
    from torch import Tensor

Kinds = Callable[[], Mapping[str, Iterable["Tensor"]]]
_GB = 2**30


class MemoryWindow:
    """Records the peak memory of the steps in its config, and writes it to `rank_N.json` in `folder`.

    Call `before_step`, `after_backward` and `after_step` in each step, and `close` at the end.
    """

    def __init__(
        self, config: MemoryConfig, folder: Path | str, *, device: str = "cpu", rank: int = 0
    ) -> None:
        self._config, self._folder, self._device, self._rank = config, Path(folder).expanduser(), device, rank
        self._step, self._peaks = 0, Counter[str]()
        self._open = ExitStack() if rank in config.dump_ranks else None
        self._recording, self._saved, self._saved_bytes = False, Counter[int](), 0
        self._begin_if_due()

    def before_step(self) -> None:
        self._step += 1
        self._begin_if_due()

    def after_backward(self, kinds: Kinds) -> None:
        """Measure the tensors that outlive a step. `kinds()` gives `weights`, `gradients` and `optimizer`."""
        if not self._recording:
            return
        seen = set[int]()
        for kind, tensors in kinds().items():
            sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
            unseen = sum(size for at, size in sizes.items() if at not in seen)
            self._peaks[kind] = max(self._peaks[kind], unseen)
            seen |= sizes.keys()

    def after_step(self) -> None:
        if self._recording and self._config.mem_info:
            held = ", ".join(f"{kind} {size / _GB:.3f}" for kind, size in self._by_kind().items())
            print(f"rank {self._rank}, memory in GB: {held}", flush=True)
        if self._step >= self._config.end_step:
            self.close()

    def close(self) -> None:
        """Stop recording, and write what was recorded."""
        opened, self._open = self._open, None
        if opened is None or not self._recording:
            return
        with opened, warn_on_failure(f"the memory record could not be written to {self._folder}"):
            record = {"format_version": 1, "peak_bytes": self._by_kind()}
            earlier = {*self._folder.glob("rank_*.json")}
            file = make_way(self._folder / f"rank_{self._rank}.json", b'"format_version": 1,\n "peak_bytes"')
            file.write_bytes(json.dumps(record, indent=1).encode() + b"\n")
            if self._device != "cpu":
                # A snapshot is an earlier output only if it lay beside an earlier record.
                mark = b"device_traces" if file in earlier else None
                _compat.dump_memory_snapshot(self._allocator, make_way(file.with_suffix(".pickle"), mark))
        self._recording = False

    @property
    def _allocator(self) -> Any:
        import torch

        return torch.get_device_module(self._device).memory

    def _by_kind(self) -> dict[str, int]:
        if self._device != "cpu":
            return {**self._peaks, "device": self._allocator.max_memory_allocated()}
        return {**self._peaks, "process": max(self._peaks["process"], psutil.Process().memory_info().rss)}

    def _begin_if_due(self) -> None:
        import torch

        if self._open is None or self._step != self._config.start_step:
            return
        self._recording = True
        if self._device == "cpu":
            self._open.enter_context(
                torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.tensor)
            )
        else:
            _compat.start_memory_history(self._allocator, self._config.stacks)
            self._open.callback(_compat.stop_memory_history, self._allocator)

    def _pack(self, tensor: "Tensor") -> "_SavedTensor":
        import torch

        saved, base = _SavedTensor(tensor.detach()), _compat.view_base(tensor)
        # A parameter and a fake tensor have other types.
        if type(base) is torch.Tensor and base.layout == torch.strided:
            at, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
            self._count(at, size, 1)
            weakref.finalize(saved, self._count, at, size, -1)
        return saved

    def _count(self, at: int, size: int, change: int) -> None:
        """Add `change` to the references that autograd holds to the storage at address `at`."""
        self._saved[at] += change
        if self._saved[at] == max(change, 0):  # its first reference came, or its last went
            self._saved_bytes += change * size
        if change > 0 and self._saved_bytes > self._peaks["activations"]:
            self._peaks["activations"] = self._saved_bytes
            self._peaks["process"] = max(self._peaks["process"], psutil.Process().memory_info().rss)


@dataclass(eq=False)
class _SavedTensor:
    """A tensor that autograd has saved. Its finalizer shows when autograd lets it go."""

    tensor: "Tensor"
