"""Where a run's metrics and events go. Only rank 0 has any."""

from functools import partial
from types import MappingProxyType

import yaml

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
from hp_trainer.config.reading import to_yaml
from hp_trainer.events import Event, StepEnded
from hp_trainer.job import Job
from hp_trainer.output import note


class Reporter:
    def __init__(self, job: Job, *, active: bool) -> None:
        self._sinks: list[Sink] = []
        self._callbacks, self._folder = job.callbacks if active else [], job.folder.path
        self.history: dict[str, tuple[float, float]] = {}  # each metric's first and last value
        self.board: Sink | None = None
        self.first_step = first_step = job.progress.step + 1 if job.start else 0
        if not active:
            return
        config, folder = job.config, job.folder
        metrics, run_id = config.metrics, str(folder.noted("run_id"))
        self._sinks.append(
            Forgiving(folder.metrics.name, partial(JsonLines, folder.metrics, first_step=first_step))
        )
        if metrics.tensorboard:
            self.board = Forgiving(
                "TensorBoard",
                partial(TensorBoard, folder.path / "tensorboard" / "global", first_step=first_step),
            )
            self._sinks.append(self.board)
        if config.wandb.enabled:
            names = {"name": folder.path.name, "project": config.wandb.project, "entity": config.wandb.entity}
            make = partial(WandB, folder.path, run_id=run_id, config=yaml.safe_load(to_yaml(config)), **names)
            self._sinks.append(Forgiving("W&B", make))
        if address := metrics.iceberg:

            def table() -> Sink:
                history = read_metrics(folder.metrics)
                return IcebergTable(
                    address, run_id=run_id, run_name=folder.path.name, first_step=first_step, history=history
                )

            self._sinks.append(Forgiving(address, table))
        every = config.training.logging_steps
        self._sinks.append(
            Console(job.schedule.total, done=job.progress.step, every=every, style=metrics.log_style)
        )

    def write(self, step: int, metrics: dict[str, float]) -> None:
        for sink in self._sinks:
            sink.write(step, metrics)
        self.history |= {
            name: (self.history.get(name, (value,))[0], value) for name, value in metrics.items()
        }
        if step:
            self.notify(StepEnded(step, MappingProxyType(metrics)))

    def notify(self, event: Event) -> None:
        for callback in self._callbacks:
            callback(event)

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()
        try:
            if self._sinks:
                write_report([self._folder], self._folder / "report.html")
        except (OSError, ValueError) as error:
            note(f"report.html could not be written ({error})")
