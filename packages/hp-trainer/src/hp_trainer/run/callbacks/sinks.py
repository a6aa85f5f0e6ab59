"""Where a run's metrics go: its folder, TensorBoard, W&B, Iceberg and the console."""

from functools import partial
from pathlib import Path

import yaml

from hp_base import note
from hp_monitor import (
    Console,
    Forgiving,
    IcebergTable,
    JsonLines,
    Sink,
    TensorBoard,
    WandB,
    read_metrics,
    write_report,
)
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.config.reading import to_yaml
from hp_trainer.config.schema import Config


class Sinks(RunCallback):
    """All of a run's sinks, which go on after `done` of its `total` steps.

    Without `run_id` there are none.
    """

    def __init__(self, config: Config, folder: Path, run_id: str | None, *, done: int, total: int) -> None:
        self._sinks: list[Sink] = []
        self._folder, self.first_step = folder, done + 1 if done else 0
        self.history: dict[str, tuple[float, float]] = {}  # each metric's first and last value
        self._first: dict[str, float] = {}
        self.board: Sink | None = None
        if run_id is None:
            return
        metrics, file, first_step = config.metrics, folder / "metrics.jsonl", self.first_step
        self._sinks.append(Forgiving(file.name, partial(JsonLines, file, first_step=first_step)))
        if metrics.tensorboard:
            self.board = Forgiving(
                "TensorBoard", partial(TensorBoard, folder / "tensorboard" / "global", first_step=first_step)
            )
            self._sinks.append(self.board)
        if config.wandb.enabled:
            names = {"name": folder.name, "project": config.wandb.project, "entity": config.wandb.entity}
            make = partial(WandB, folder, run_id=run_id, config=yaml.safe_load(to_yaml(config)), **names)
            self._sinks.append(Forgiving("W&B", make))
        if address := metrics.iceberg:

            def table() -> Sink:
                return IcebergTable(
                    address,
                    run_id=run_id,
                    run_name=folder.name,
                    first_step=first_step,
                    history=read_metrics(file),
                )

            self._sinks.append(Forgiving(address, table))
        self._console = Console(
            total, done=done, every=config.training.logging_steps, style=metrics.log_style
        )
        self._sinks.append(self._console)

    def on_run_start(self, state: RunState) -> RunState:
        return self.on_step_end(state) if state.metrics else state

    def on_step_end(self, state: RunState) -> RunState:
        if self._sinks:
            self._console.expect(state.progress.planned_steps)
        for sink in self._sinks:
            sink.write(state.step.number, state.metrics)
        self._first = {**state.metrics, **self._first}
        if state.step.number:  # A value from before training alone says nothing of it.
            self.history |= {name: (self._first[name], value) for name, value in state.metrics.items()}
        return state

    def close(self) -> None:
        """Close the sinks, and write report.html."""
        for sink in self._sinks:
            sink.close()
        try:
            if self._sinks:
                write_report([self._folder], self._folder / "report.html")
        except (OSError, ValueError) as error:
            note(f"report.html could not be written ({error})")
