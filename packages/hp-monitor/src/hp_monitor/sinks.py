"""The sinks that metrics are written to. After a resume, each holds every step once."""

import json
import math
import os
import sys
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from hp_base import first_line, printable

Metrics = Mapping[str, float]


class Sink(Protocol):
    """A destination for each step's metrics."""

    def write(self, step: int, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


def one_line(value: object) -> str:
    """Return a name or a message with every control character escaped."""
    return printable(str(value)).replace("\n", r"\n").replace("\t", r"\t")


def as_strict_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values with NaN and Infinity as strings, since strict JSON has neither."""
    return {
        k: json.dumps(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }


def read_metrics(path: Path) -> dict[int, dict[str, float]]:
    """Read what JsonLines wrote, by step. A line that is cut off or foreign is passed over."""
    steps = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            values = {name: float(value) for name, value in json.loads(line).items()}
            steps[int(values.pop("step"))] = values
    return steps


def curves_of(steps: Mapping[int, Metrics]) -> dict[str, dict[int, float]]:
    """Turn what `read_metrics` returns into each metric's values by step."""
    curves: dict[str, dict[int, float]] = {}
    for step, metrics in steps.items():
        for name, value in metrics.items():
            curves.setdefault(name, {})[step] = value
    return curves


class Forgiving:
    """Wraps the sink that `make` opens, so that a failure gives one warning and never stops training.

    A sink that could be opened is tried again at each step.
    """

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
        except Exception as error:  # the disk, the server and the library raise their own
            if not self._warned:
                cause = first_line(error, named=True)
                said = one_line(f"warning: {self._name} fails ({cause}); training goes on")
                print(said, file=sys.stderr, flush=True)
            self._warned = True
            return None


class JsonLines:
    """A sink that writes a line of strict JSON for each step.

    Lines from `first_step` on, which an earlier attempt has left, are removed.
    """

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

    def write(self, step: int, metrics: Metrics | Mapping[str, Any]) -> None:
        self._file.write(json.dumps({"step": step, **as_strict_json(metrics)}).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()


class TensorBoard:
    """A sink that writes TensorBoard event files. It needs the extra `tensorboard`."""

    def __init__(self, folder: Path, *, first_step: int = 0) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)

    def write(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WandB:
    """A sink that logs to Weights & Biases, beside any run that the caller has open.

    The same `run_id` continues a run. Metrics are plotted over `step`, and a step that is taken again has
    both its points. `options` go to `wandb.init`. It needs the extra `wandb`.
    """

    def __init__(
        self, folder: Path, *, run_id: str, config: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        import wandb

        # By default, `init` would return or finish a run that the caller has open.
        if wandb.run is not None and wandb.run.id != run_id:
            options = {"reinit": "create_new"} | options
        self._run = wandb.init(
            dir=str(folder), id=run_id, resume="allow", config=dict(config or {}), **options
        )
        # W&B drops whatever is logged below its own last step, as all is after a rollback.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Metrics) -> None:
        self._run.log({**metrics, "step": step})

    def close(self) -> None:
        self._run.finish()


def _step_of(line: bytes) -> int:
    """Return a line's step, or -1 for a foreign line, which is thereby kept."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return -1


def eval_loss_of(logged: Container[str]) -> str:
    """Return the name of the evaluation's loss that compares with `training/total_loss`."""
    return "eval/total_loss" if "eval/total_loss" in logged else "eval/loss"


def is_further_score(name: str) -> bool:
    """Return whether a metric is an evaluation's, and none of its losses."""
    return name.startswith("eval/") and name.split("/")[1] not in ("loss", "total_loss")
