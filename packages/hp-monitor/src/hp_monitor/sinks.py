"""Places that metrics are written to. After a resume, each step stands in them once."""

import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

Metrics = Mapping[str, float]


class Sink(Protocol):
    def write(self, step: int, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


def strictly(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or Infinity, so they become text."""
    return {
        k: json.dumps(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }


def read_metrics(path: Path) -> dict[int, dict[str, float]]:
    """What JsonLines wrote, by step. A line that is cut off, or not ours, is passed over."""
    steps = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            values = {name: float(value) for name, value in json.loads(line).items()}
            steps[int(values.pop("step"))] = values
    return steps


class Forgiving:
    """A sink that warns of a failure, once, and never raises. One that could be opened is tried again."""

    def __init__(self, name: str, make: Callable[[], Sink]) -> None:
        self._name, self._warned = name, False
        self._sink: Sink | None = self._attempt(make)

    def write(self, step: int, metrics: Metrics) -> None:
        if self._sink:
            self._attempt(self._sink.write, step, metrics)

    def close(self) -> None:
        if self._sink:
            self._attempt(self._sink.close)

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:  # a disk's, a server's or a library's
            if not self._warned:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                print(f"warning: {self._name} fails ({cause}); training goes on", file=sys.stderr, flush=True)
            self._warned = True
            return None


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
        self._file.write(json.dumps({"step": step, **strictly(metrics)}).encode() + b"\n")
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


class WandB:
    """Needs the extra `wandb`. The same `run_id` goes on with a run, whose server passes over known steps."""

    def __init__(
        self, folder: Path, *, run_id: str, config: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        import wandb

        self._run = wandb.init(
            dir=str(folder), id=run_id, resume="allow", config=dict(config or {}), **options
        )

    def write(self, step: int, metrics: Metrics) -> None:
        self._run.log(dict(metrics), step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


def _step_of(line: bytes) -> int:
    """A line that is not ours is kept."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return -1
