"""Where a run's metrics and events go. Only rank 0 has any."""

from types import MappingProxyType

from hp_monitor import Console, JsonLines, Sink, TensorBoard
from hp_trainer.events import Event, StepEnded
from hp_trainer.job import Job


class Reporter:
    def __init__(self, job: Job, *, active: bool) -> None:
        self._sinks: list[Sink] = []
        self._callbacks = job.callbacks if active else []
        self.history: dict[str, tuple[float, float]] = {}  # each metric's first and last value
        if not active:
            return
        config, done = job.config, job.progress.step
        first_step = done + 1 if job.start else 0
        self._sinks.append(JsonLines(job.folder.metrics, first_step=first_step))
        if config.metrics.tensorboard:
            self._sinks.append(TensorBoard(job.folder.path / "tensorboard" / "global", first_step=first_step))
        every, style = config.training.logging_steps, config.metrics.log_style
        self._sinks.append(Console(job.schedule.total, done=done, every=every, style=style))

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
