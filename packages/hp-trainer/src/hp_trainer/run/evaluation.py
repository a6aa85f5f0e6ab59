"""Evaluation during a run: the algorithm's metrics, and scores on generated answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from hp_profiler import section
from hp_sampling import Completion
from hp_trainer.algorithms.base import Algorithm
from hp_trainer.data.loader import DataLoader, Records
from hp_trainer.data.schedule import Step, is_due
from hp_trainer.run.glimpses import write_glimpses
from hp_trainer.run.prepare import RunSpec
from hp_trainer.run.scoring import HeldOut
from hp_trainer.run.user_scoring import score_on_first_rank
from hp_trainer.runtime.signals import Stopper
from hp_trainer.runtime.watchdog import Watchdog
from hp_trainer.telemetry.metrics import named_metrics
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.sampling.ranks import Sampling
from hp_trainer.trainer.storage import Storage
from hp_trainer.trainer.trainer import Trainer


@dataclass(frozen=True)
class Evaluator:
    """It evaluates when the config says so. Without evaluation data, it returns no metrics."""

    run: RunSpec
    module: TrainModule
    trainer: Trainer
    algorithm: Algorithm
    storage: Storage
    stopper: Stopper
    watchdog: Watchdog

    def after(self, step: Step) -> dict[str, float]:
        """Evaluate if it is due after this step."""
        training = self.run.config.training
        at_epoch = step.ends_epoch is not None and is_due(step.ends_epoch, training.eval_epochs)
        return (
            self.evaluate(step.number)
            if step.last or at_epoch or is_due(step.number, training.eval_steps)
            else {}
        )

    def evaluate(self, step: int) -> dict[str, float]:
        run, dataset = self.run, self.run.data.dataset
        if not len(dataset.eval_records):
            return {}
        with section("evaluation"), self.stopper.evaluating():
            has_loss = run.config.needs.learn_from != "prompts"
            output = self.algorithm.evaluate(self.trainer, self._batches()) if has_loss else None
            scores = self._score(run.held_out, step) if run.held_out else {}
            if count := run.config.monitor.eval_answers:
                self.watchdog.beat(writing=True)
                write_glimpses(self._sampling, run.data, count, step, run.folder, self.storage.ranks)
        metrics = named_metrics("eval", "loss", output, dataset.eval_corpus.names) if output else {}
        return metrics | {f"eval/{name}": value for name, value in scores.items()}

    @cached_property
    def _sampling(self) -> Sampling:
        on_host = not self.run.model.sampling_room.fits
        return Sampling(self.module, self.run.data.preprocessor, self.storage, on_host=on_host)

    def _batches(self) -> Iterator[Records]:
        for records in DataLoader(self.run.data.dataset).evaluation(self.run.config.training):
            self.watchdog.beat()
            yield records

    def _score(self, held_out: HeldOut, step: int) -> dict[str, float]:
        config, questions = self.run.config, held_out.questions.questions
        options = (config.generation.temperature or 0, config.generation.top_p, config.training.seed)

        def generate(indices: list[int], limit: int) -> list[Completion]:
            prompts = [questions[index].prompt for index in indices]
            return [one for (one,) in self._sampling.sample(prompts, 1, limit, *options)]

        score = partial(held_out.score, held_out.questions.answer(generate), self.run.folder, step)
        return score_on_first_rank(score, self.storage.ranks, self.stopper, self.watchdog)
