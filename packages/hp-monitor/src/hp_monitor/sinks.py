"""Files that metrics are written to. After a resume, each step stands in them once."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

Metrics = Mapping[str, float]


class Sink(Protocol):
    def write(self, step: int, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    """One line of strict JSON for each step. Lines from `first_step` on, left by an earlier try, are cut."""

    def __init__(self, path: Path, *, first_step: int = 0) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        self._file.seek(0)
        kept = 0
        for line in self._file:
            if not line.endswith(b"\n") or _step_of(line) >= first_step:
                break
            kept += len(line)
        self._file.truncate(kept)
        self._file.seek(0, os.SEEK_END)

    def write(self, step: int, metrics: Metrics) -> None:
        strict = {
            name: value if math.isfinite(value) else json.dumps(value) for name, value in metrics.items()
        }
        self._file.write(json.dumps({"step": step, **strict}).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()


class TensorBoard:
    """Needs the extra `tensorboard`."""

    def __init__(self, folder: Path, *, first_step: int = 0) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)

    def write(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


def _step_of(line: bytes) -> int:
    """A line that is not ours is kept."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return -1
